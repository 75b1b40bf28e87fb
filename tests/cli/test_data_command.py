import json
import re
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from overbrim.finetune import preview
from overbrim.finetune.data.tokenizing import UNLEARNED
from overbrim.finetune.source import byte_tokenizer
from tests.finetune.data.templates import TEMPLATES, chat, tokenizer_for
from tests.finetune.plain import LLAMA

RECORDS = Path(__file__).parents[1] / "finetune" / "data" / "records"
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call><|im_end|>\n'


@pytest.fixture(autouse=True)
def model(tmp_path):
    """Its weights cannot be read, and are not needed."""
    tokenizer_for("qwen2_5").save_pretrained(tmp_path / "model")
    config = LLAMA | {"vocab_size": 300, "max_position_embeddings": 2048}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "model/model.safetensors").write_text("broken")


@pytest.mark.parametrize(
    ("name", "only_seen", "learned"),
    [
        ("weight_zero", "Six.", "Eight.<|im_end|>\n"),
        ("parts_with_value", "Name a fruit.", "A quince.<|im_end|>\n"),
        ("alpaca_history", "Name a capital.", "Lisbon.<|im_end|>\nThe Tagus.<|im_end|>\n"),
        ("tool_arguments_as_text", "Celsius.", CALL % ("set_oven", '{"degrees": 220}')),
        (
            "sharegpt_function_call",
            '<tool_response>\n{"time": "14:05"}',
            CALL % ("tide_at", '{"port": "Brest"}') + "Just after two.<|im_end|>\n",
        ),
    ],
)
def test_json_shows_what_is_seen_and_learned(command, name, only_seen, learned):
    outcome = command("data", "model", RECORDS / f"{name}.jsonl", "--json")
    assert outcome.status == 0, outcome.err
    record = json.loads(outcome.out)
    assert record.keys() == {"seen", "learned"}
    assert record["learned"] == learned and only_seen in record["seen"]


def test_refusals(command):
    command("data", "model", RECORDS / "labelled_bad.jsonl").assert_refused("labelled bad")
    Path("plain.jinja").write_text(TEMPLATES["smollm2"])
    arguments = "data", "model", RECORDS / "tool_arguments_as_text.jsonl"
    refusal = command(*arguments, "--chat-template", "plain.jinja")
    refusal.assert_refused("line 1: the chat template plain.jinja drops the tool call")
    command(*arguments, "--json", "--show", 2).assert_refused("--max-records")


def test_a_config_file_with_decomposed_accents(command):
    Path("é.csv").write_text("Requête,Reply\nQ,A\n", encoding="utf-8")
    options = "data: e\u0301.csv\ncolumns: [Reque\u0302te, Reply]\nmodel: model\n"
    Path("c.yaml").write_text(options, encoding="utf-8")
    outcome = command("data", "--config", "c.yaml", "--json")
    assert json.loads(outcome.out)["learned"] == "A<|im_end|>\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.yaml", b"\n", "is empty"),
        ("c.yaml", "split:\xa0a\nsubset: b".encode(), "Line 1 has a no-break space"),
        ("c.yaml", "split:\xa0a".encode(), "Line 1 has a no-break space"),
        ("c.toml", b"```toml\nshow = 1\n```", "Line 1 is a Markdown code fence"),
        ("c.toml", "# é".encode("cp1252"), "Save the file as UTF-8"),
    ],
)
def test_a_config_file_is_refused_with_the_cause(command, name, content, cause):
    Path(name).write_bytes(content)
    command("data", "--config", name).assert_refused(name, cause)


def test_it_marks_the_first_records_and_counts_all(command):
    rows = [{"prompt": "[b]Q\x1b", "completion": "A" * n} for n in (1, 2, 3, 30)]
    Path("d.jsonl").write_text("\n".join(map(json.dumps, [*rows, chat("Q", "A", label=False)])))
    options = "--chat-template", "none", "--seq-len", 20, "--too-long", "cut", "--show", 2
    out = command("data", "model", "d.jsonl", *options).out
    assert re.findall(r"<B>\[b]Q\\x1b\n\[\[(A+)<E>]]", out) == ["A", "AA"]
    assert "4 records (prompts), 50 tokens, 22 learned" in out
    assert "least 9, median 10, 90% 20, 99% 20, most 20" in out
    assert "Records skipped: 1; cut: 1" in out and "2 to train on and 1 held out" in out


def test_pieces_join_up_where_cuts_divide_characters_or_words(monkeypatch):
    monkeypatch.setattr(preview, "_DECODED_TOKENS", 5)
    text = "日本語 ✅ é" * 5
    runs = preview.decoded_runs(byte_tokenizer(), np.array(list(text.encode())))
    assert "".join(piece for piece, _ in runs) == text
    core = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    runs = preview.decoded_runs(tokenizer, np.array([UNLEARNED, 1]))
    assert list(runs) == [("a", False), (" b", True)]
