"""Records that went through Arrow mean what they meant as JSON Lines."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from overbrim.finetune.data.reading import Reading
from overbrim.finetune.data.sources import Data
from tests.finetune.data.templates import chat


def call(**arguments):
    return {"content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


PARTS = [{"type": "text", "text": "Yo"}]
LIKE_JSON = ("42", "1.50", "true", "[1, 2]", "[]", '{"a": "b/é"}', '[{"a":1}]')
# Each makes ``datasets`` store JSON at another depth.
CASES = {
    "contents": [chat(PARTS, 'one\n"two" é/'), *(chat("Q", text) for text in LIKE_JSON)],
    "messages": [chat({"content": "Hi", "name": "bob"}, "é\n"), chat("Yo", "42")],
    "arguments": [chat(call(a="é") | {"role": "assistant"}), chat(call(b=None) | {"role": "ai"})],
    "columns": [{"prompt": "Q\né", "completion": "1.50"}, {"prompt": "Q", "completion": 7}],
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def read(name, **options):
    return [replace(each, where="") for each in Data(name, None, Reading(**options)).records()]


def as_lines(rows):
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read("a.jsonl")


def card(folder, file):
    Path(folder).mkdir()
    Path(folder, file).write_bytes(Path(file).read_bytes())
    front = f"configs:\n- config_name: default\n  data_files: {file}"
    Path(folder, "README.md").write_text(f"---\n{front}\n---\n")


def without_json_type(kind):
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([(each.name, without_json_type(each.type)) for each in kind])
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(without_json_type(kind.value_type))
    return getattr(kind, "storage_type", kind)


@pytest.mark.parametrize("case", CASES)
def test_what_datasets_stores_as_json(case):
    datasets = pytest.importorskip("datasets", "4.7", "older releases have no Json feature")
    expected = as_lines(CASES[case])
    rows = datasets.Dataset.from_json("a.jsonl")
    assert "Json" in str(rows.features) and len(expected) == len(rows)
    rows.to_parquet("a.parquet")
    rows.save_to_disk("saved")
    card("hub", "a.parquet")
    card("hub_lines", "a.jsonl")
    table = pyarrow.parquet.read_table("a.parquet")
    pyarrow.parquet.write_table(table, "typed.parquet", store_schema=False)
    fields = [(each.name, without_json_type(each.type)) for each in table.schema]
    plain = pyarrow.schema(fields, metadata=table.schema.metadata)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table.to_pylist(), plain), "told.parquet")
    for name in ("a.parquet", "typed.parquet", "told.parquet", "saved", "hub", "hub_lines"):
        assert read(name) == expected, name


def test_cells_of_a_data_set_in_csv_stay_text():
    Path("a.csv").write_text("prompt,completion,system\nNA,007,\nQ,1.50,S\n")
    card("hub", "a.csv")
    found = [(each.prompt, each.completion, each.system) for each in read("hub")]
    assert found == [("NA", "007", ""), ("Q", "1.50", "S")]


def test_plain_strings_are_not_parsed():
    rows = [chat('"Quoted"', text) for text in (*LIKE_JSON, "null", json.dumps(PARTS))]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert read("a.parquet") == as_lines(rows)


def test_a_map_of_json_values():
    values = pyarrow.array(['"dry"', "[1]"], pyarrow.json_())
    variables = pyarrow.MapArray.from_arrays([0, 2], ["tone", "days"], values)
    table = pyarrow.table({"prompt": ["Q"], "completion": ["A"], "chat_template_kwargs": variables})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert read("a.parquet")[0].variables == {"tone": "dry", "days": [1]}


def test_a_run_of_release_0_2_keeps_the_quotes_that_it_had():
    table = pyarrow.table({"text": pyarrow.array(['"a\\nb"'], pyarrow.json_())})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert read("a.parquet")[0].blocks == ["a\nb"]
    assert read("a.parquet", legacy=True)[0].blocks == ['"a\\nb"']
