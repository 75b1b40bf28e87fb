"""A column or a key that changes a record's meaning is honoured, or the record is refused."""

import json

import pytest

from overbrim import InvalidInput
from tests.finetune.data.templates import Reader, chat

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<E>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PAIR = {"prompt": "Q", "completion": "A"}
QUESTION, GOOD = chat("Q", "A")["messages"]
BAD = GOOD | {"content": "X"}
LONG = chat("P", "O", "Q")["messages"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "X"},
        {"prompt": "Q", "response": "X", "chosen": "A", "rejected": "X"},
        {"instruction": "Q", "chosen": "A", "rejected": "X"},
        {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
        {"conversations": [QUESTION], "chosen": GOOD, "rejected": BAD},
        {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
        {"chosen": json.dumps([QUESTION, GOOD]), "rejected": json.dumps([QUESTION, BAD])},
        {"prompt": "Q", "messages": [QUESTION, BAD], "chosen": [QUESTION, GOOD], "rejected": "X"},
    ],
)
def test_preference_data_teaches_the_chosen_reply(row):
    read = Reader(TEMPLATE)
    assert read(row) == ("u:Q<E>a:A<E>", "A<E>") and "rejected one is not" in read.notes


def test_turns_that_both_replies_share_are_the_prompt():
    row = {"chosen": [*LONG, GOOD], "rejected": [*LONG, BAD]}
    assert Reader(TEMPLATE)(row) == ("u:P<E>a:O<E>u:Q<E>a:A<E>", "A<E>")


@pytest.mark.parametrize("row", [PAIR, chat("Q", "A")])
@pytest.mark.parametrize(
    ("key", "bad", "good"),
    [
        ("label", False, True),
        ("Label", "FALSE", "TRUE"),
        ("label", 0, 1),
        ("label", "bad", "geography"),
        ("kto_tag", False, True),
        ("weight", "0.0", 1.0),
        ("loss_weight", 0, float("nan")),
        ("rejected", True, False),
        ("chosen", "false", "true"),
    ],
)
def test_a_record_labelled_bad_is_skipped_aloud(row, key, bad, good):
    read = Reader(TEMPLATE)
    assert read(row | {key: good})[1] == "A<E>" and "skipped" not in read.notes
    assert read(row | {key: bad}) == ("", "") and "skipped a record" in read.notes


@pytest.mark.parametrize("history", [[["P", "O"]], '[["P", "O"]]', "[['P', 'O']]", "[('P', 'O')]"])
def test_ms_swifts_columns(history):
    read = Reader(TEMPLATE)
    row = {"system": "S", "query": "Q", "response": "A", "rejected_response": "X"}
    assert read(row | {"history": history}) == ("s:S<E>u:P<E>a:O<E>u:Q<E>a:A<E>", "O<E>A<E>")
    assert "rejected one is not" in read.notes and "not trained on" not in read.notes
    assert read({"query": "Q", "response": "X", "chosen": "A"})[1] == "A<E>"
    assert read({"query": "Q", "chosen": "A", "rejected": "X"}) == ("u:Q<E>a:A<E>", "A<E>")


def test_a_query_does_not_change_a_shape_that_release_0_2_read():
    swift = {"query": "X", "response": "Y"}
    for row in ({"text": "T"}, PAIR, chat("Q", "A"), {"question": "Q", "answer": "A"}):
        assert Reader(TEMPLATE)(row | swift) == Reader(TEMPLATE)(row)
    assert Reader(TEMPLATE)(swift | {"text": ""})[1] == "Y<E>"
    assert Reader(TEMPLATE, legacy=True)(swift | {"text": ""}) == ("", "")


def test_messages_in_cells_are_messages_only_after_a_prompt_of_messages():
    read, reply = Reader(TEMPLATE), json.dumps([GOOD])
    assert read({"prompt": json.dumps([QUESTION]), "completion": reply})[1] == "A<E>"
    assert read({"prompt": "Write a chat.", "completion": reply})[1] == f"{reply}<E>"


def test_a_missing_chosen_reply_does_not_fall_back_on_another():
    assert Reader(TEMPLATE)(PAIR | {"chosen": "", "rejected": "A"}) == ("", "")


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (chat("Q", {"content": "A", "weight": 0.5}), "weight"),
        (chat("Q", {"content": "A", "train_detail": [{"train": False}]}), "train_detail"),
        (chat("Q", {"content": "A", "mask": 1}), "mask"),
        (chat("Q", "A", images=["cat.png"]), "images"),
        (chat("Q", "A", context="Facts"), "context"),
        (PAIR | {"choices": ["A", "B"]}, "choices"),
        (PAIR | {"label": 3}, "label"),
        (PAIR | {"history": ["P"]}, "history"),
    ],
)
def test_what_cannot_be_honoured_is_refused_until_it_is_ignored(row, key):
    with pytest.raises(InvalidInput, match=f"here: .*--ignore-columns {key}"):
        Reader(TEMPLATE)(row)
    assert Reader(TEMPLATE, ignore_columns=frozenset([key]))(row) == ("u:Q<E>a:A<E>", "A<E>")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat({"content": "Q", "train": True}, "A"), "only the assistant's turns"),
        (chat("Q", {"content": [{"type": "image", "value": "a.png"}]}), "not text"),
        (chat("Q", {"content": [{"text": "A", "weight": 0}]}), "Mark the message"),
        (chat("Q", {"tool_calls": [{"name": "f", "arguments": "{a"}]}), "is not JSON"),
        (chat("Q", {"tool_calls": [{"arguments": {}}]}), "Give it a name"),
        (chat("Q", {"tool_calls": [{"name": "\ud800"}]}), "half of a character"),
        (chat("Q", {"tool_calls": [{"name": ""}]}), "Give it a name"),
        (chat("Q", "X", chosen="A", rejected="X"), "already ends with a reply"),
        ({"text": "A", "label": False}, "may be a class"),
    ],
)
def test_mistakes(row, message):
    with pytest.raises(InvalidInput, match=f"here: .*{message}"):
        Reader(TEMPLATE)(row)


@pytest.mark.parametrize("key", ["rejected", "rejected_response"])
def test_columns_cannot_name_the_rejected_reply(key):
    with pytest.raises(InvalidInput, match="Name the chosen one"):
        Reader(TEMPLATE, columns=("prompt", key))({"prompt": "Q", key: "X"})


@pytest.mark.parametrize(
    ("row", "seen", "learned"),
    [
        ({"text": " <B>A<E>\n", "label": 0}, "<B>A<E>", "A<E>"),
        ({"prompt": "<B>Q", "completion": "A<E>\n"}, "<B>Q\nA<E>", "A<E>"),
        (PAIR | {"history": '[["P", "O"]]'}, "<B>P\nO<E>\nQ\nA<E>", "O<E>A<E>"),
        (PAIR | {"system_prompt": "S", "context": "C"}, "<B>S\n\nQ\n\nC\nA<E>", "A<E>"),
        (PAIR | {"input": "Q"}, "<B>Q\nA<E>", "A<E>"),
    ],
)
def test_without_a_template(row, seen, learned):
    assert Reader(None)(row) == (seen, learned)
