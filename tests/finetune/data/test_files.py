"""However a file was saved, it gives the same records, or a message with the line and the cause."""

import codecs
import csv
import gzip
import io
import json
import tracemalloc
import unicodedata
from contextlib import ExitStack
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from overbrim import InvalidInput
from overbrim.finetune.corpus import Corpus, Sequencing
from overbrim.finetune.data import decoding, tokenizing
from overbrim.finetune.data.reading import Reading
from overbrim.finetune.data.records import Document
from overbrim.finetune.data.sources import Data
from overbrim.finetune.source import byte_tokenizer

TEXT = "Café “notes”, €5\n\n    indented\t[bold]line[/bold]\nEnd."
PAIRS = [("Café; or tea?", 'A "drink", hot'), ("Two\n  lines", "2020-01-01"), ("NA", "1.50")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("prompt", "completion"), rows=PAIRS, **dialect):
    csv.writer(out := io.StringIO(), lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None, split=None, **options):
    """Return the records as text or pairs, and the notes."""
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    reading = Reading(**options)
    records = [
        "".join(each.blocks) if isinstance(each, Document) else (each.prompt, each.completion)
        for each in Data(name, split, reading).records()
    ]
    return records, reading.notes.summary()


def tokens(name):
    reading = Reading()
    making = tokenizing.Tokenizing(
        byte_tokenizer(), reading, template_name=None, most_tokens=99, too_long="refuse"
    )
    parts = making.parts(Data(name, None, reading).records())
    return bytes(token & tokenizing.TOKEN for part in parts for token in part.tokens.tolist())


SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined_boms": lambda text: text[:5].encode("utf-8-sig") + text[5:].encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank_lines_after": lambda text: (text + "\n \n\n").encode(),
    "utf16_crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16_big": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf16_unmarked": lambda text: text.encode("utf-16-le"),
    "utf16_big_unmarked": lambda text: text.encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "utf32_unmarked": lambda text: text.encode("utf-32-le"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_way_a_file_was_saved_does_not_change_its_tokens(form, monkeypatch):
    pairs = "".join(f"{prompt}\n{completion}" for prompt, completion in PAIRS)
    samples = {"a.txt": (TEXT, TEXT), "a.csv": (table(), pairs), "a.jsonl": (JSONL, pairs)}
    monkeypatch.setattr(tokenizing, "PIECE_CHARACTERS", 10)
    # Small blocks end inside characters and line ends.
    for size in (1 << 20, 7, 8, 9):
        monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", size)
        for name, (content, expected) in samples.items():
            Path(name).write_bytes(SAVED[form](content))
            assert tokens(name) == expected.encode()


LAYOUTS = {
    "semicolons.csv": (table(delimiter=";"), ""),
    "tabs.TSV": (table(delimiter="\t"), ""),
    "quoted.csv": (table(quoting=csv.QUOTE_ALL), ""),
    "case.csv": (table((" Prompt", "COMPLETION ")), ""),
    "blank.csv": (table(rows=[PAIRS[0], (), ("", ""), *PAIRS[1:]]), ""),
    "title.csv": ("Text\n\n" + table(), "line 1 ('Text'): skipped a line above the header"),
    "excel.csv": ("sep=;\n" + table(delimiter=";"), "above the header"),
    "joined.csv": (table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]), "line 3: skipped a repeat"),
    "gap.csv": (table() + "Why?,\n", "line 6: skipped a record with an empty prompt or completion"),
    "more.csv": (table(("id", "prompt", "completion"), [(7, *p) for p in PAIRS]), "'id' is not"),
    "unmarked.csv": (table().encode("utf-16-le"), "read as utf-16-le"),
    "dos.csv": (table() + "\x1a", ""),
    "swift.csv": (table(("query", "response")), ""),
    "array.json": (json.dumps(ROWS, indent=2), ""),
    "wrapped.json": (json.dumps({"data": ROWS}), ""),
    "number.jsonl": (JSONL.replace('"1.50"', "1.50"), ""),
    "case.jsonl": (JSONL.replace('"prompt"', '"Prompt"').replace("\n", "\n\n"), ""),
    "packed.jsonl.gz": (gzip.compress(JSONL.encode()), ""),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    content, note = LAYOUTS[name]
    records, notes = read(name, content)
    assert records == PAIRS
    assert note in notes and bool(note) == bool(notes)


MISTAKES = {
    "western.csv": (table().encode("cp1252"), "line 2 .after 'Caf'.: .*--encoding, such as cp1252"),
    "russian.txt": (b"one\n" + "Привет".encode("cp1251"), "line 2: this is not utf-8.*--encoding"),
    "mixed.txt": ("é\n".encode() + "é\n".encode("cp1252"), "line 2: this is not utf-8"),
    "halved.txt": (TEXT.encode("utf-16")[:-1], "line 4 .*is cut short"),
    "wide.txt": ("Привет мир".encode("utf-16-le"), "NUL.*--encoding utf-16-le"),
    "zeros.txt": (bytes(100), "line 1: there is a NUL"),
    "book.xlsx": (b"PK\x03\x04", "Office document"),
    "short.txt.gz": (gzip.compress(TEXT.encode())[:-9], "is whole and readable"),
    "open.csv": (table() + 'a,"b\nc,d\n', "line 6: a quote is never closed"),
    "comma.csv": (table() + "a,b,c\n", "line 6: the row has 3 cells"),
    "total.csv": (table() + "Total\n", "line 6: the row has 1 cell,"),
    "names.csv": ("a,b\n1,2\n", "line 1: .*--columns"),
    "twice.csv": ("text,Text\na,b\n", "line 1: two columns"),
    "broken.jsonl": (JSONL + '{"text": "a\n', "line 4: this is not JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "line 1: the file ends inside its array"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
    "half.jsonl": (JSONL + '{"prompt": "a"}', "line 4: the record has 'prompt'"),
    "nan.jsonl": ('{"text": NaN}', "line 1: text is nan"),
    "surrogate.jsonl": (r'{"text": "\ud83d"}', "line 1: .*half of a character"),
    "role.jsonl": ('{"messages": [{"content": "a"}]}', "line 1: message 1 .* a role"),
    "bad.parquet": (b"PAR1", "row 1: this cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(name):
    content, message = MISTAKES[name]
    with pytest.raises(InvalidInput, match=f"{name}.*{message}"):
        read(name, content)


def test_options_say_what_cannot_be_detected():
    assert read("a.txt", "Привет".encode("cp1251"), encoding="cp1251") == (["Привет"], "")
    assert read("a.csv", table().encode("cp1252"), encoding="cp1252") == (PAIRS, "")
    records, notes = read("a.csv", table().encode("utf-8-sig"), encoding="cp1252")
    assert records == PAIRS and "as its first bytes say" in notes
    with pytest.raises(InvalidInput, match="such as utf-16-le"):
        read("a.txt", TEXT.encode("utf-16-le"), encoding="utf-16")
    assert read("a.csv", table(("Q", "A")), columns=("q", "a")) == (PAIRS, "")
    assert read("a.dat", JSONL, format="json") == (PAIRS, "")
    assert "give --format json" in read("a.dat")[1]


def test_unseen_spaces_are_kept_and_mentioned():
    text = "a\nb\xa0c\nd  \ne"
    records, notes = read("a.txt", text)
    assert records == [text] and "line 2: no-break" in notes and "line 3: spaces at the" in notes


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", 'text\n"'), ("b.csv", 'text\n"\n')]
)
def test_an_endless_record_is_refused_before_the_rest_is_read(name, start, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 1000)
    # Reaching the NUL would give another message.
    content = start + ("x" * 99 + start[-1].strip('"')) * 200 + "\0"
    with pytest.raises(InvalidInput, match=f"{name}, line 2: .*more than 500 characters"):
        read(name, content, record_characters=500)


LARGE = {
    "numbers.jsonl": '{"text": "a", "e": [' + "0.1," * 100_000 + "0]}",
    "lists.jsonl": '{"text": "a", "e": [' + "[]," * 100_000 + "0]}",
    "cells.csv": "prompt,completion\n" + ('"' + "a" * 400 + '\n",') * 2000,
    "lines.csv": "prompt,completion\n" + '"a\n",' * 100_000,
    "list.parquet": [{"text": "a", "e": [0] * 100_000}],
    "among.parquet": [{"text": "a"}] * 999 + [{"text": "a" * 100_000}],
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_record_is_refused_before_it_fills_memory(name, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 1000)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(LARGE[name]), name)
    else:
        Path(name).write_text(LARGE[name])
    with ExitStack() as cleanup, pytest.raises(InvalidInput, match=f"{name}.*more than 1,000"):
        tracemalloc.start()
        cleanup.callback(tracemalloc.stop)
        try:
            sum(1 for _ in Data(name, None, Reading(record_characters=1000)).records())
        finally:
            assert tracemalloc.get_traced_memory()[1] < 100_000


def test_parquet_does_not_give_a_call_the_arguments_of_other_calls():
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": 2}}]
    rows = [{"messages": [{"role": "assistant", "tool_calls": calls}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    (record,) = Data("a.parquet", None, Reading()).records()
    assert [call["function"] for call in record.turns[0].message["tool_calls"]] == calls


@pytest.mark.parametrize(
    "text", ["Café", "¿Qué? ¡Sí! ñandú", "{}<>|||.@### é ~~~^^^", "x" * 99 + "é"]
)
def test_short_odd_and_late_text_beyond_ascii(text, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 32)
    assert read("a.txt", text)[0] == read("a.txt", text.encode("utf-16"))[0] == [text]
    with pytest.raises(InvalidInput, match="--encoding"):
        read("a.txt", text.encode("cp1252"))


def test_bad_bytes_far_into_a_file_are_found_on_their_line(monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 1000)
    with pytest.raises(InvalidInput, match="line 9001: this is not utf-8"):
        read("a.txt", "é\r\n".encode() * 9000 + b"\xe9\n")


def test_a_folder_is_read_in_order_without_its_evaluation_files():
    Path("set/train").mkdir(parents=True)
    Path("set/train/1.csv").write_bytes(table(rows=PAIRS[:1]).encode())
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[1:]), "set/train/2.parquet")
    for name in ("test.txt", "README.md", "photo.png", ".hidden.txt"):
        Path("set", name).write_text("Other")
    records, notes = read("set")
    assert records == PAIRS and "test.txt: not trained on" in notes and "README.md and 1 " in notes
    assert read("set", split="test")[0] == ["Other"]


@pytest.mark.parametrize("kind", ["card", "saved"])
def test_a_data_set_is_read_as_one_on_the_hub_is(kind, monkeypatch, tmp_path):
    import datasets  # Here, so that `pytest -m gpu` can collect this file without it.

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = datasets.Dataset.from_list(ROWS)
    if kind == "saved":
        datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk("set")
    else:
        Path("set").mkdir()
        rows.to_parquet("set/a.parquet")
        rows.select([1]).to_parquet("set/b.parquet")
        files = "[{split: train, path: a.parquet}, {split: test, path: b.parquet}]"
        card = f"---\nconfigs:\n- config_name: default\n  data_files: {files}\n---\n"
        Path("set/README.md").write_text(card)
    assert read("set")[0] == PAIRS and read("set", split="test")[0] == PAIRS[1:2]
    with pytest.raises(InvalidInput, match=r"no split 'dev'.*train, test"):
        read("set", split="dev")


def test_a_hub_that_cannot_be_reached(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    with pytest.raises(InvalidInput, match=r"nobody/nothing is no file.*the connection"):
        read("nobody/nothing")


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_data(name, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(tokenizing, "PIECE_CHARACTERS", 1000)
    texts = ["word " * 99 + "end"] * 1000
    Path(name).write_text(json.dumps(texts) if name == "a.json" else "\n".join(["text", *texts]))
    reading = Reading(record_characters=1000)
    making = tokenizing.Tokenizing(
        byte_tokenizer(), reading, template_name=None, most_tokens=512, too_long="refuse"
    )
    sequencing = Sequencing(
        seq_len=512, packing=True, held_out=1, max_records=None, too_long="refuse"
    )
    corpus = Corpus(making, sequencing, 0)
    with ExitStack() as cleanup:
        tracemalloc.start()
        cleanup.callback(tracemalloc.stop)
        corpus.read(Data(name, None, reading), Path(), cleanup, lambda count: None)
        assert corpus.pack(512, 512).training > 950
        assert tracemalloc.get_traced_memory()[1] < Path(name).stat().st_size / 2
