"""Prompts and conversations: what is learned, and that packing and dealing do not change it."""

import json
import math
import os
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from overbrim import InvalidInput
from overbrim.cli import main
from overbrim.finetune import progress
from overbrim.finetune.data.messages import Turn
from overbrim.finetune.data.reading import Notes, Reading
from overbrim.finetune.data.records import Conversation, Document, Pair
from overbrim.finetune.data.store import Store
from overbrim.finetune.data.tokenizing import TOKEN, UNLEARNED, Tokenizing
from overbrim.finetune.source import byte_tokenizer
from tests.finetune.plain import LLAMA, held_out_losses, mean_loss, train_plainly, weights
from tests.support.training_cases import device

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
PAIRS = [(f"{n}*{n % 7}=", "x" * (n % 5) + str(n * (n % 7))) for n in range(40)]
OPTIONS = ("--lr", 3e-3, "--precision", "fp32", "--output", "out", "--eval-data", "eval.jsonl")


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, pairs in {"train.jsonl": PAIRS[:33], "eval.jsonl": PAIRS[33:]}.items():
        lines = (json.dumps({"prompt": a, "completion": b}) for a, b in pairs)
        (tmp_path / name).write_text("\n".join(lines))
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    torch.manual_seed(1)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    model.save_pretrained(tmp_path / "base")


def base():
    return transformers.AutoModelForCausalLM.from_pretrained("base").to(device())


def sequences(pairs, packing, templated=False):
    found = []
    for prompt, reply in pairs:
        prompt, reply = (f"<u>{prompt};<a>", f"{reply};") if templated else (f"{prompt}\n", reply)
        tokens = torch.tensor(list((prompt + reply).encode()))
        if not (packing and found) or sum(len(t) for t, _ in found[-1]) + len(tokens) > 32:
            found.append([])
        found[-1].append((tokens, tokens.where(torch.arange(len(tokens)) >= len(prompt), -100)))
    return found


def finetune(command, *options, model="base"):
    outcome = command("finetune", model, "train.jsonl", *OPTIONS, *options)
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.mark.parametrize(
    ("packing", "templated", "schedule"), [(True, False, "cosine"), (False, True, "linear")]
)
def test_it_equals_a_plain_loop_over_single_records(command, packing, templated, schedule):
    options = ["--packing" if packing else "--no-packing", "--schedule", schedule, "--warmup", 2]
    options += ["--steps", 6, "--accumulate", 3, "--weight-decay", 0.1, "--clip", 0.5]
    options += ["--chat-template", "chat.jinja"] * templated
    out = finetune(command, *options, "--tensorboard", "--eval-every", 4, "--report", "r.html")
    assert "6 steps on" in Path("r.html").read_text()
    fall = {"cosine": lambda x: (1 + math.cos(math.pi * x)) / 2, "linear": lambda x: 1 - x}
    rates = [1.5e-3, 3e-3] + [3e-3 * fall[schedule](step / 4) for step in range(4)]
    model = base()
    train_plainly(model, sequences(PAIRS[:33], packing, templated), 6, rates, 0.1, 0.5)
    loss = mean_loss(model, sequences(PAIRS[33:], packing, templated)).item()
    assert_close(weights("out"), model.cpu().state_dict(), atol=1e-5, rtol=0)
    assert held_out_losses(out)[1] == pytest.approx(loss, abs=1e-4)
    assert "Note" not in out
    logs = EventAccumulator("out/logs").Reload()
    assert [each.value for each in logs.Scalars("train/learning_rate")] == pytest.approx(rates)
    assert [each.step for each in logs.Scalars("held_out/loss")] == [0, 4, 6]
    saved = transformers.AutoTokenizer.from_pretrained("out").chat_template
    assert saved == (TEMPLATE if templated else None)


def run_on_rank(folder, *options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.chdir(folder)
        patch.setattr(progress, "_LOG_SECONDS", 0)  # As if reading took long.
        main([str(each) for each in ("finetune", "base", "train.jsonl", *OPTIONS, *options)])
    return ended.value.code


def test_two_ranks_weigh_every_token_alike_and_one_rank_resumes(ranks, command, tmp_path):
    options = "--accumulate", 2, "--clip", 0, "--warmup", 0, "--save-every", 2
    assert ranks(2).run(run_on_rank, tmp_path, *options, "--steps", 2, "--batch-size", 1) == [0, 0]
    finetune(command, *options, "--steps", 4, "--resume")
    train_plainly(model := base(), sequences(PAIRS[:33], True), 4, [3e-3] * 4, clip=math.inf)
    assert_close(weights("out"), model.cpu().state_dict(), atol=1e-5, rtol=0)


def test_two_ranks_sample_and_merge(ranks, tmp_path):
    options = "--lora", "--merge", "--sample", "2*2=", "--steps", 2, "--weights", "streamed"
    assert ranks(2).run(run_on_rank, tmp_path, *options) == [0, 0]
    merged = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
        tmp_path / "out/adapter",
        torch_device="cpu",
    ).merge_and_unload()
    assert_close(weights(tmp_path / "out"), merged.state_dict(), atol=0, rtol=0)


def test_lora_equals_peft_across_a_resume(command):
    options = "--lora", "--lora-rank", 2, "--warmup", 0, "--save-every", 2
    finetune(command, *options, "--steps", 2)
    assert "Wrote the adapter" in finetune(command, *options, "--steps", 4, "--resume")
    model = base()
    torch.manual_seed(0)
    with device():
        config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    train_plainly(model, sequences(PAIRS[:33], True), 2, [3e-3] * 4)
    loaded = peft.PeftModel.from_pretrained(base(), "out")
    assert_close(loaded.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    again = "finetune", "base", "train.jsonl", *OPTIONS, *options, "--resume"
    command(*again, "--lora-alpha", 9).assert_refused("LoRA options")
    command(*again, "--lora-targets", "q_proj").assert_refused("LoRA options")


def convolving():
    config = transformers.Lfm2Config(
        **LLAMA | {"model_type": "lfm2", "num_key_value_heads": 2},
        layer_types=["conv", "full_attention"],
    )
    transformers.Lfm2ForCausalLM(config).save_pretrained("base")


def test_records_that_would_mix_get_rows_of_their_own_on_any_rank(ranks, command, tmp_path):
    convolving()
    options = "--clip", 0, "--warmup", 0, "--save-every", 2, "--weights", "streamed"
    first = *options, "--steps", 2, "--batch-size", 1, "--activations", "recompute"
    assert ranks(2).run(run_on_rank, tmp_path, *first) == [0, 0]
    out = finetune(command, *options, "--epochs", 0.5, "--resume")
    steps = math.ceil(len(sequences(PAIRS[:33], True)) / 4)
    assert "each gets its own" in out and f"step {steps}/{steps}" in out
    train_plainly(model := base(), sequences(PAIRS[:33], True), 2, [3e-3] * steps, clip=math.inf)
    assert_close(weights("out"), model.cpu().state_dict(), atol=1e-5, rtol=0)


OWN_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM
os.environ["OWN_CODE_RAN"] = "yes"
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_with_the_flag(command, monkeypatch, tmp_path):
    for module in ("dynamic_module_utils", "utils"):
        monkeypatch.setattr(f"transformers.{module}.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # So that the path is restored afterwards.
    monkeypatch.setenv("OWN_CODE_RAN", "no")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = LLAMA | {"model_type": "own", "auto_map": classes}
    Path("base/config.json").write_text(json.dumps(config))
    Path("base/own.py").write_text(OWN_CODE)
    command("finetune", "base", "train.jsonl").assert_refused("--trust-remote-code")
    assert os.environ["OWN_CODE_RAN"] == "no"
    finetune(command, "--trust-remote-code", "--steps", 1, "--lora", "--merge")
    plan = "plan", "base", "--batch-size", 1, "--seq-len", 8, "--lora"
    command(*plan).assert_refused("--trust-remote-code")
    assert command(*plan, "--trust-remote-code").status == 0
    assert os.environ["OWN_CODE_RAN"] == "yes" and Path("out/own.py").read_text() == OWN_CODE


def spelled(tokenizer, tokens):
    """Return the text, with what is learned in braces."""
    words = ((tokenizer.decode([token & TOKEN]), token & UNLEARNED) for token in tokens.tolist())
    return "".join(word if given else f"{{{word}}}" for word, given in words).replace("}{", "")


def tokenize(tokenizer, record, most_tokens=99, too_long="refuse"):
    notes, templated = Notes(), bool(tokenizer.chat_template)
    making = Tokenizing(
        tokenizer,
        Reading(notes=notes),
        template_name="T" * templated or None,
        most_tokens=most_tokens,
        too_long=too_long,
    )
    return [spelled(tokenizer, part.tokens) for part in making.parts([record])], notes.summary()


ROLES = ("system", "user", "assistant", "user", "assistant")
CHAT = Conversation(
    "here",
    [
        Turn({"role": r, "content": t}, r == "assistant")
        for r, t in zip(ROLES, "SABCD", strict=True)
    ],
)


def test_only_replies_are_learned():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    assert tokenize(tokenizer, CHAT) == (["<s>S;<u>A;<a>{B;}<u>C;<a>{D;}"], "")
    tokenizer.chat_template = TEMPLATE + "{% if not add_generation_prompt %}!{% endif %}"
    found, notes = tokenize(tokenizer, CHAT)
    assert found == ["<s>S;<u>A;<a>{B;!}", "<s>S;<u>A;<a>B;<u>C;<a>{D;!}"] and "alone" in notes
    tokenizer.chat_template = TEMPLATE.replace("messages", "messages if m.role != 'system'")
    with pytest.raises(InvalidInput, match=r"here: T drops message 1 \(system\)"):
        tokenize(tokenizer, CHAT)


@pytest.mark.hub
def test_a_real_chat_template():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    (found,), _ = tokenize(tokenizer, CHAT)
    assert re.findall("{([^}]*)}", found) == ["B<|im_end|>\n", "D<|im_end|>\n"]
    assert re.sub("[{}]", "", found) == tokenizer.apply_chat_template(
        [t.message for t in CHAT.turns], tokenize=False
    )


def test_a_record_beyond_the_sequence_is_cut_or_skipped_aloud():
    pair, tokenizer = Pair("here", "ab", "cdef"), byte_tokenizer()
    assert tokenize(tokenizer, pair, 5, "cut") == (["ab\n{cd}"], "here: cut a record to 5 tokens.")
    for most_tokens, too_long in ((5, "skip"), (3, "cut")):
        found, notes = tokenize(tokenizer, pair, most_tokens, too_long)
        assert not found and "here: skipped" in notes


def test_documents_run_on_and_every_sequence_starts_as_the_model_expects(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<b>", "eos_token": "<e>"})
    tokenizer.add_bos_token = True
    making = Tokenizing(tokenizer, Reading(), template_name=None, most_tokens=6, too_long="refuse")
    store = Store(tmp_path, making.leading)
    for part in making.parts(
        [Document("", ["abcdefg"]), Document("", ["hi"]), Pair("", "j", " k")]
    ):
        store.add(part)
    store.flush()
    store.pack(6, together=True)
    found = [spelled(tokenizer, store[index]) for index in range(len(store))]
    store.close()
    assert found == ["<b>{abcde}", "<b>{fg<e>}<b>{h}", "<b>{i<e>}", "<b>j{ k<e>}"]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "mistral", "gemma"])
def test_the_byte_tokenizer_loads_beside_any_config(model_type, tmp_path):
    text = "Café “notes”, 日本語 ✅\n\n    indented\t[bold]line[/bold]\nEnd.\n"
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
