"""A learned reply's reasoning is learned in any spelling, or the record is refused."""

import re

import pytest

from overbrim import InvalidInput
from tests.finetune.data.templates import Reader, chat

ANSWER = {"type": "text", "text": "Yes."}


def text_parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def before_answer(*parts):
    return {"content": [*parts, ANSWER]}


SPELLINGS = {
    "value": before_answer({"type": "reasoning", "value": "A.\n\nB."}),
    "text": before_answer(*text_parts("reasoning", "A.", "B.")),
    "content": before_answer({"type": "reasoning", "content": "A.\n\nB."}),
    "anthropic": before_answer({"type": "thinking", "thinking": "A.\n\nB.", "signature": "x"}),
    "mistral": before_answer(
        {"type": "thinking", "thinking": text_parts("text", "A", ".\n\nB."), "closed": True}
    ),
    "openai": before_answer(
        {
            "type": "reasoning",
            "summary": text_parts("summary_text", "Short."),
            "content": text_parts("reasoning_text", "A.", "B."),
        }
    ),
    "openai summary": before_answer(
        {"type": "reasoning", "content": [], "summary": text_parts("summary_text", "A.", "B.")}
    ),
    "gemini": before_answer({"text": "A.\n\nB.", "thought": True}),
    "details": {"content": "Yes.", "reasoning_details": text_parts("reasoning.text", "A.", "B.")},
    "thought": {"content": "Yes.", "thought": "A.\n\nB."},
    "repeated": before_answer(*text_parts("reasoning", "A.\n\nB.")) | {"thinking": "A.\n\nB."},
    "empty key": {"content": "Yes.", "reasoning_content": "", "reasoning": "A.\n\nB."},
}


@pytest.mark.parametrize(
    ("name", "key"),
    [("qwen3", "reasoning_content"), ("gptoss", "thinking"), ("mistral_medium_3_5", "reasoning")],
)
def test_every_spelling_renders_as_the_stock_library_renders_the_templates_key(name, key):
    read = Reader(name)
    messages = chat("Q", {"content": "Yes.", key: "A.\n\nB."})["messages"]
    expected = read.tokenizer.apply_chat_template(messages, tokenize=False)
    for spelling, reply in SPELLINGS.items():
        seen, learned = read(chat("Q", reply))
        assert seen == expected and "A.\n\nB." in learned, spelling


@pytest.mark.parametrize(
    ("spelling", "key"), [("value", "reasoning"), ("mistral", "thinking"), ("details", "reasoning")]
)
def test_reasoning_that_the_template_cannot_write_is_refused_until_it_is_ignored(spelling, key):
    row = chat("Q", SPELLINGS[spelling])
    with pytest.raises(InvalidInput, match=f"drops the {key} of message 2.*--ignore-columns"):
        Reader("llama3")(row)
    assert Reader("llama3", ignore_columns=frozenset([key]))(row)[1] == "Yes.<|eot_id|>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Q", before_answer({"type": "redacted_thinking", "data": "x"})), "is encrypted"),
        (chat("Q", before_answer({"type": "reasoning", "steps": "A."})), "with no text"),
        (chat("Q", before_answer(ANSWER, *text_parts("reasoning", "A."))), "after its text"),
        (chat("Q", SPELLINGS["value"] | {"thinking": "C."}), "the texts differ"),
        (chat(SPELLINGS["value"], "Yes."), "its role is 'user'"),
    ],
)
def test_mistakes(row, message):
    with pytest.raises(InvalidInput, match=f"here: .*{message}"):
        Reader("qwen3")(row)


@pytest.mark.parametrize(
    ("name", "reply", "lost"),
    [
        ("deepseek_r1_distill", "Hmm.\n</think>\n\nYes.", "Hmm."),
        ("deepseek_r1_distill", "Yes.</think>Yes.", ""),
        ("qwen3", "So.<think>Hmm.</think>Yes.", "So."),
        ("qwen3", "<think>Hmm.</think>Well.</think>Yes.", "Well."),
        ("qwen3", "<think></think>Hmm.</think>Yes.", "Hmm."),
        ("qwen3", {"content": "Yes.", "reasoning_content": "Hmm.", "thinking": "Well."}, "Well."),
        ("gemma4", "<|channel>thought\nHmm.<channel|>Yes.", "Hmm."),
        ("{% for m in messages %}{{ m.content.split('◁/')[-1] }}<E>{% endfor %}", "Hm◁/Yes.", ""),
    ],
)
def test_text_that_a_template_cuts_from_a_reply_is_refused(name, reply, lost):
    with pytest.raises(InvalidInput, match=f"drops reasoning or other text of message 2.*{lost}"):
        Reader(name)(chat("Q", reply))
    assert "Yes." in Reader(name, legacy=True)(chat("Q", reply))[1]


@pytest.mark.parametrize(
    ("name", "reply", "learned"),
    [
        ("qwen3", "Hmm.\n</think>\n\nYes.", "<think>\nHmm.\n</think>\n\nYes."),
        ("qwen3", "<think></think>Yes.", "<think>\n\n</think>\n\nYes."),
        ("qwen3", {"content": "", "reasoning": "Hmm."}, "<think>\nHmm.\n</think>\n\n"),
        (
            "qwen3",
            {"content": "<think>Hmm.</think>Yes.", "reasoning_content": ""},
            "<think>\nHmm.\n</think>\n\nYes.",
        ),
        ("deepseek_r1_distill", "<think>\n</think>Yes.", "Yes."),
    ],
)
def test_a_template_may_respell_the_tags(name, reply, learned):
    assert re.sub("<[|\uff5c].*\n?", "", Reader(name)(chat("Q", reply))[1]) == learned


def test_marks_give_way_where_they_drop_the_reasoning_of_earlier_replies():
    row = chat("Q", "Hmm.</think>One.", "Q", "Well.</think>Two.")
    sentences = re.compile(r"[A-Z][a-z]+\.").findall
    assert sentences(Reader("lfm2_2_5")(row)[1]) == ["Hmm.", "One.", "Well.", "Two."]
    assert sentences(Reader("lfm2_2_5", legacy=True)(row)[1]) == ["One.", "Well.", "Two."]


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_reply_follows_its_own_prompt_where_adding_it_rewrites_the_one_before(opening):
    read, replies = Reader("lfm2_v3"), [f"{opening}Hmm.</think>One.", f"{opening}Well.</think>Two."]
    row = chat("Q", replies[0], "R", replies[1])
    options = {"tokenize": False, "add_generation_prompt": True}
    prompt = read.tokenizer.apply_chat_template(row["messages"][:3], **options)
    one, two = (f"{reply}<|im_end|>\n" for reply in replies)
    assert read(row) == (prompt + two, one + two)


def test_a_turn_that_is_not_learned_may_lose_its_reasoning():
    row = chat("Q", {"content": "Hmm.</think>One.", "weight": 0}, "Q", "Two.")
    seen, learned = Reader("deepseek_r1_distill")(row)
    assert "One." in seen and "Hmm." not in seen and learned.startswith("Two.")
