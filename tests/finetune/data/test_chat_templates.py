"""What is learned from chats as people have them, under every chat template that TRL ships."""

import json
import re
from pathlib import Path

import pytest

from overbrim import InvalidInput
from overbrim.finetune.data.tokenizing import TOKEN, UNLEARNED
from tests.finetune.data.templates import TEMPLATES, Reader, chat

ROWS = {p.stem: json.loads(p.read_text()) for p in (Path(__file__).parent / "records").iterdir()}
MARKED = [name for name, text in TEMPLATES.items() if re.search(r"\{%-?\s*generation", text)]
SEVERAL = ("qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss", "gemma4", "qwen3_training")
ORDINARY = chat("Name a fruit.", "A quince.", "Another?", "A fig.")


def trl_tokens(tokenizer, name, messages):
    """Return the tokens and the mask that TRL trains on with ``assistant_only_loss``."""
    if name.startswith(("idefics", "llava", "smolvlm")):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    found = tokenizer.apply_chat_template(
        messages, chat_template=TEMPLATES[name], return_assistant_tokens_mask=True
    )
    return found["input_ids"], found["assistant_masks"]


def assert_learned_or_refused(read, reply):
    try:
        learned = read(chat("Q", reply, "Q", reply))[1]
    except InvalidInput as error:
        assert re.search(r"drops .* of message 2 \(assistant", str(error))
    else:
        sentence = re.compile(r"[A-Z][a-z]+\.")
        assert sentence.findall(learned) == sentence.findall(reply) * 2


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template(name):
    """One test for each, since compiling a template takes longer than all of these checks."""
    read = Reader(name)
    seen, learned = read(ORDINARY)
    assert learned.count("A quince.") == learned.count("A fig.") == 1
    assert "Name a" in seen and "Name a" not in learned and "Another" not in learned
    assert learned.rstrip().endswith(tuple(read.stops))
    ours = [((t & TOKEN).tolist(), (t & UNLEARNED == 0).tolist()) for t in read.tokens(ORDINARY)]
    if name in MARKED:
        assert ours == [trl_tokens(read.tokenizer, name, ORDINARY["messages"])]

    seen, learned = read(ROWS["weight_zero"])
    assert "Six." in seen and "Six." not in learned and "Eight." in learned
    assert read(ROWS["parts_with_value"]) == read(chat("Name a fruit.", "A quince."))
    turns = "Name a capital.", "Lisbon.", "And its river?", "The Tagus."
    assert read(ROWS["alpaca_history"]) == read(chat(*turns))
    assert read(chat("<B>Name a fruit.", "A quince.<E>\n")) == read(ROWS["parts_with_value"])
    assert read(ROWS["labelled_bad"]) == ("", "")
    preference = {"prompt": "Name a fruit.", "chosen": "A quince.", "rejected": "A cat."}
    assert read(preference) == read(ROWS["parts_with_value"])

    if re.search(r"</think>|<channel\|>", TEMPLATES[name]):  # The others cut no reply.
        assert_learned_or_refused(read, "Hmm.\n</think>\n\nYes.")
        assert_learned_or_refused(read, "So.<think>Hmm.</think>Well.</think>Yes.")
        assert_learned_or_refused(read, "<|channel>thought\nHmm.<channel|>Yes.")

    if "tool_call" not in TEMPLATES[name] or name == "mistral_v2":  # It names them to refuse them.
        for row in ("tool_arguments_as_text", "sharegpt_function_call"):
            with pytest.raises(InvalidInput, match=r"here: the template under test (drops|fails)"):
                read(ROWS[row])
        return
    learned = read(ROWS["tool_arguments_as_text"])[1]
    assert re.search(r"set_oven.*degrees.*220", learned, re.DOTALL)
    assert '\\"' not in learned and "{'" not in learned and "None" not in learned
    seen, learned = read(ROWS["sharegpt_function_call"])
    assert re.search(r"tide_at.*Brest.*Just after two", learned, re.DOTALL)
    assert "14:05" in seen and "14:05" not in learned


@pytest.mark.parametrize("name", [name for name in TEMPLATES if f"{name}_training" in TEMPLATES])
def test_a_models_own_template_learns_what_trls_marked_copy_does(name):
    read, row = Reader(name), chat("Name a fruit.", "A quince.")
    (tokens,) = read.tokens(row)
    ids, mask = trl_tokens(read.tokenizer, f"{name}_training", row["messages"])
    ours = read(row)[1]
    theirs = read.tokenizer.decode([token for token, on in zip(ids, mask, strict=True) if on])
    if name in MARKED or (tokens & TOKEN).tolist() != ids:
        # TRL's copy has other marks than the makers', or writes another text.
        assert "A quince." in ours and "A quince." in theirs
    elif name.startswith(("nemotron", "qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_thinking")):
        # The prompt opens a thought in other words than the finished turn has.
        assert ours.partition("</think>")[1:] == theirs.partition("</think>")[1:]
    else:  # LLaVA's copy leaves the space after a turn to the next one.
        assert ours.removesuffix(" " * (name == "llava_next")) == theirs


@pytest.mark.parametrize("name", SEVERAL)
def test_arguments_render_as_the_stock_library_renders_an_object(name):
    read, arguments = Reader(name), {"city": "Évora", "days": [1, 2]}
    call = {"type": "function", "function": {"name": "rain", "arguments": arguments}}
    row = chat("Rain?", {"content": "", "tool_calls": [call]})
    expected = read.tokenizer.apply_chat_template(row["messages"], tokenize=False)
    text = json.dumps(arguments, separators=(",", ":"))
    for reply in (
        {"tool_calls": [{"function": {"name": "rain", "arguments": text}}]},
        {"tool_calls": json.dumps([{"name": "rain", "arguments": json.dumps(text)}])},
        {"content": None, "function_call": {"name": "rain", "arguments": text}},
        {"role": "function_call", "content": json.dumps({"name": "rain", "arguments": arguments})},
    ):
        assert read(chat("Rain?", reply))[0].removesuffix("<|observation|>") == expected


@pytest.mark.parametrize("name", SEVERAL)
def test_sharegpts_bare_schemas_reach_the_template(name):
    row = ROWS["tool_arguments_as_text"]
    assert "Celsius." in Reader(name)(row | {"tools": json.dumps([row["tools"][0]["function"]])})[0]


@pytest.mark.parametrize("name", SEVERAL)
@pytest.mark.parametrize(
    "mark", [{"loss_weight": 0.0}, {"train": False}, {"Loss": "false"}, {"masked": True}]
)
def test_a_mark_on_any_turn_is_honoured(name, mark):
    seen, learned = Reader(name)(chat("Q", "One.", "Q", {"content": "Two."} | mark, "Q", "Three."))
    assert "Two." in seen and re.findall("One|Two|Three", learned) == ["One", "Three"]


def two_calls(call_ids, results, question="Rain or tide?"):
    """A chat whose reply calls ``rain`` and ``tide``. Each result gives its message's keys."""
    calls = [
        {"id": call_id, "function": {"name": name, "arguments": {"at": "Brest"}}}
        for call_id, name in zip(call_ids, ("rain", "tide"), strict=True)
    ]
    results = [{"role": "tool"} | each for each in results]
    last = {"role": "assistant", "content": "Both."}
    return chat(question, {"content": "", "tool_calls": calls}, *results, last)


WET, HIGH = {"content": "Wet"}, {"content": "High"}
TWO_CALLS = {
    "no ids": two_calls([None, ""], [WET, HIGH]),
    "only names": two_calls([None, None], [HIGH | {"name": "tide"}, WET | {"name": "rain"}]),
    "on calls": two_calls(["call_1", "call_2"], [WET, HIGH | {"tool_call_id": ""}]),
    "on results": two_calls(
        [None] * 2, [WET | {"tool_call_id": "a"}, HIGH | {"tool_call_id": "b"}]
    ),
    "swapped": two_calls(["a", "b"], [HIGH | {"tool_call_id": "b"}, WET | {"tool_call_id": "a"}]),
    "numbers": two_calls([0, 1], [HIGH | {"tool_call_id": 1}, WET | {"tool_call_id": 0}]),
}


def mistral_ids(text):
    """Return the id of each function that is called, and of each result."""
    calls = re.findall(r'"name": "(\w+)", "arguments": \{.*?\}, "id": "(.*?)"', text)
    return dict(calls), dict(re.findall(r'"content": (\w+), "call_id": "(.*?)"', text))


@pytest.mark.parametrize("ids", TWO_CALLS)
@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_7b_v0_3_training"])
def test_mistral_gets_ids_of_nine_characters_that_pair_calls_and_results(name, ids):
    calls, results = mistral_ids(Reader(name)(TWO_CALLS[ids])[0])
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in calls.values())
    assert results == {"Wet": calls["rain"], "High": calls["tide"]}
    assert calls["rain"] != calls["tide"]


@pytest.mark.parametrize("ids", TWO_CALLS)
def test_each_result_has_the_name_of_its_own_call(ids):
    seen = Reader("gemma4")(TWO_CALLS[ids])[0]
    named = re.findall(r"response:(\w+)\{.*?(Wet|High)", seen)
    assert sorted(named) == [("rain", "Wet"), ("tide", "High")]


def test_supplied_ids_vary_with_the_chat_and_not_with_the_run():
    rows = [two_calls([None, None], [WET, HIGH], question) for question in ("A?", "B?", "A?")]
    first, other, again = (mistral_ids(Reader("mistral_nemo")(row)[0])[0] for row in rows)
    assert first == again and not {*first.values()} & {*other.values()}


def test_ids_that_the_template_takes_are_kept():
    row = two_calls(["abcDEF123", "call_2"], [WET, HIGH])
    assert mistral_ids(Reader("mistral_nemo")(row)[0])[0]["rain"] == "abcDEF123"
    any_length = TEMPLATES["mistral_nemo"].replace("|length != 9", " == ''")
    assert mistral_ids(Reader(any_length)(row)[0])[0] == {"rain": "abcDEF123", "tide": "call_2"}


@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_7b_v0_3_training"])
def test_a_system_message_that_only_the_prompt_shows(name):
    read, row = Reader(name), chat("Q", "One.", "R", "Two.", system="Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, *row["messages"]]
    options = {"tokenize": False, "add_generation_prompt": True}
    first, second = (read.tokenizer.apply_chat_template(messages[:n], **options) for n in (2, 4))
    assert "Be brief." in first and "Be brief." in second
    one, two = (" " * ("7b" in name) + reply + "<E>" for reply in ("One.", "Two."))
    assert read(row) == (first + one + second + two, one + two)


@pytest.mark.parametrize("name", ["smollm3", "smollm3_training"])
def test_calls_go_in_the_reply_where_the_template_only_asks_for_them(name):
    call = '<tool_call>\n{"name": "%s", "arguments": {"at": "Brest"}}\n</tool_call>'
    reply = "\n".join([call % "rain", call % "tide"])
    row = TWO_CALLS["no ids"] | {"tools": ROWS["tool_arguments_as_text"]["tools"]}
    by_hand = [*row["messages"]]
    by_hand[1] = {"role": "assistant", "content": reply}
    seen, learned = (read := Reader(name))(row)
    assert seen == read.tokenizer.apply_chat_template(by_hand, tools=row["tools"], tokenize=False)
    assert reply in learned and "Wet" not in learned
    assert "so they go in the reply" in str(read.notes)


def test_white_space_after_the_templates_eos_token_is_seen_and_not_learned():
    read = Reader("tinyllama")
    assert read(ORDINARY)[1] == "A quince.<E>A fig.<E>" and read(ORDINARY)[0].endswith("<E>\n")
    assert read({"prompt": "<|user|>\nQ<E>\n<|assistant|>\n", "completion": "A"})[1] == "A<E>"


@pytest.mark.parametrize("name", ["glm4moe", "glm4_7", "glm5"])
def test_a_turn_that_the_next_role_ends(name):
    read = Reader(name)
    assert re.findall(r"\.<\|user\|>", read(ORDINARY)[1]) == [".<|user|>"] * 2
    assert read(ROWS["tool_arguments_as_text"])[1].endswith("</tool_call><|observation|>")
    assert set(read.stops) == {"<E>", "<|user|>", "<|observation|>"}


def test_a_template_with_no_special_tokens_gets_the_end_token():
    read = Reader("{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}")
    assert read(chat("Q", "A")) == ("u:Q a:A <E>", "a:A <E>")


@pytest.mark.parametrize(
    ("name", "stops"),
    [("llama3_1_v2", "<|eot_id|>"), ("cohere2", "<|END_OF_TURN_TOKEN|>"), ("gptoss", "<|return|>")],
)
def test_only_the_end_of_a_turn_becomes_a_stop(name, stops):
    (read := Reader(name))(chat("Q", "A"))
    assert read.stops == ["<E>", stops]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe"])
@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_goes_where_the_template_looks_for_it(name, key):
    row = chat("Q", {"content": "One.", key: "Hmm."}, "Q", {"content": "Two.", key: "Well."})
    assert re.findall(r"[A-Z][a-z]+\.", Reader(name)(row)[1]) == ["Hmm.", "One.", "Well.", "Two."]


TOOL_RESULT = chat("Q", "A", {"role": "tool", "content": "A"}, "B")


@pytest.mark.parametrize(
    ("name", "row", "dropped"),
    [
        ("phi3", TOOL_RESULT, r"drops message 3 \(tool\)"),
        ("smollm2", chat("Q", "A", tools=[{"name": "f"}]), "drops the tools"),
        ("smollm2", chat("Q", "A", documents=[{"text": "D"}]), "drops the documents"),
        ("llama3", chat("Q", {"content": "A", "thinking": "T"}), "drops the thinking of message 2"),
        ("deepseek_r1_distill", chat("Q", "<think>T</think>A"), "drops the <think> block"),
        (
            "llama3_1",
            chat("Q", {"content": "A", "tool_calls": [{"name": "f"}]}),
            r"drops message 2 \(assistant\)",
        ),
        ("qwen2_5", chat("Q", "A", {"role": "npc", "content": "A"}, "B"), "does not know the role"),
    ],
)
def test_what_a_template_drops_is_an_error(name, row, dropped):
    with pytest.raises(InvalidInput, match=f"here: the template under test {dropped}"):
        Reader(name)(row)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3"])
def test_text_that_is_already_in_the_template(name):
    read, row = Reader(name), chat("Q", "A")
    options = {"tokenize": False, "add_generation_prompt": True}
    prompt = read.tokenizer.apply_chat_template(row["messages"][:1], **options)
    seen, learned = read(row)
    for completion in ("A", learned):
        assert read({"prompt": prompt, "completion": completion}) == (seen, learned)
    assert read({"text": seen})[0].count("<B>") == 1


def test_a_records_own_template_variables():
    read = Reader("{{ tone }}" + TEMPLATES["smollm2"])
    assert read(chat("Q", "A", chat_template_kwargs={"tone": "Dry"}))[0].startswith("Dry<|im_")
