"""The output folder stands in for the source, and says how it was made."""

import json
import os
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from overbrim.finetune.progress import Utilization
from tests.finetune.data.templates import chat, tokenizer_for
from tests.finetune.plain import LLAMA, weights

OPTIONS = ("--lr", 3e-3, "--precision", "fp32", "--warmup", 0, "--seq-len", 32)
TEXT = LLAMA | {"num_key_value_heads": 2, "head_dim": 16}
del TEXT["model_type"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("A short line of plain text.\n" * 30)
    torch.manual_seed(1)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    model.save_pretrained(tmp_path / "base")


@pytest.fixture
def finetune(command):
    def run(model, *options, data="text.txt", output="out", steps=2):
        arguments = model, data, *OPTIONS, "--output", output, "--steps", steps, *options
        outcome = command("finetune", *arguments)
        assert outcome.status == 0, outcome.err
        return outcome.out

    return run


def qwen3_5():
    text = TEXT | {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def gemma3():
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=TEXT, vision_config=vision, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config)


@pytest.mark.parametrize("options", [(), ("--lora", "--merge")])
@pytest.mark.parametrize("make", [qwen3_5, gemma3])
def test_a_multimodal_model_keeps_its_class_its_tower_and_its_files(finetune, make, options):
    (source := make()).save_pretrained("vlm")
    Path("vlm/preprocessor_config.json").write_text('{"size": 8}')
    before = load_file("vlm/model.safetensors")
    if make is qwen3_5:  # A head for speculative decoding, which only servers load.
        before["mtp.fc.weight"] = torch.randn(4, 4)
        save_file(before, "vlm/model.safetensors", {"format": "pt"})
    finetune("vlm", *options, "--weight-decay", 0.1, "--save-every", 1, steps=1)
    finetune("vlm", *options, "--weight-decay", 0.1, "--resume")
    after = load_file("out/model.safetensors")
    assert after.keys() == before.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed and all(re.search("language_model|lm_head", key) for key in changed)
    assert transformers.AutoConfig.from_pretrained("out").architectures == [type(source).__name__]
    assert Path("out/preprocessor_config.json").read_text() == '{"size": 8}'


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_merge_equals_pefts_own(finetune, command, kind):
    sizes = {
        "llama": TEXT,
        "gpt2": {"vocab_size": 256, "n_embd": 16, "n_layer": 1, "n_head": 2},
        "qwen3_moe": TEXT
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    }
    config = transformers.AutoConfig.for_model(kind, **sizes[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(kind)
    finetune(kind, "--lora", "--save-every", 2)
    assert "merged model" in finetune(kind, "--lora", "--merge", "--resume")
    base = transformers.AutoModelForCausalLM.from_pretrained(kind)
    expected = peft.PeftModel.from_pretrained(base, "out/adapter").merge_and_unload().state_dict()
    assert_close(weights("out"), expected, atol=0, rtol=0)
    assert any(not torch.equal(value, expected[key]) for key, value in weights(kind).items())
    again = "finetune", kind, "text.txt", *OPTIONS, "--output", "out", "--lora", "--resume"
    command(*again).assert_refused("Add --merge")


@pytest.mark.parametrize("options", [(), ("--lora",)])
def test_the_generation_config_keeps_its_values_and_gains_the_end_of_turn(finetune, options):
    tokenizer = tokenizer_for("phi4")
    config = transformers.LlamaConfig(**LLAMA | {"vocab_size": len(tokenizer)})
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    # Transformers loads this, and refuses to save it.
    Path("base/generation_config.json").write_text('{"temperature": 0.9, "eos_token_id": 2}')
    Path("chats.jsonl").write_text(f"{json.dumps(chat('Q', 'A'))}\n" * 6)
    out = finetune("base", *options, data="chats.jsonl")
    assert "[[A<|im_end|>]]" in out and ("base's generation config" in out) == bool(options)
    found = transformers.GenerationConfig.from_pretrained("out")
    stops = [2, *tokenizer.convert_tokens_to_ids(["<E>", "<|im_end|>"])]
    assert (found.temperature, found.eos_token_id) == (0.9, stops)


@pytest.mark.parametrize("kind", ["bert", "bart", "roberta", "xlnet", "whisper"])
def test_models_that_are_not_causal_are_refused(command, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(kind)
    command("finetune", kind, "text.txt").assert_refused("causal language models only")
    command("plan", kind, "--batch-size", 1, "--seq-len", 8).assert_refused("causal language")


def test_an_output_that_will_not_fit_is_refused_before_training(command, finetune, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 1024}
    Path("wide.json").write_text(json.dumps(LLAMA | sizes))
    finetune("wide.json", "--save-every", 1)
    model, checkpoint = (
        sum(path.stat().st_size for path in Path("out").glob(pattern))
        for pattern in ("*.safetensors", "checkpoint/*/*")
    )
    usage = shutil.disk_usage(".")
    saving = [("--save-every", 1, "--moments", kind) for kind in ("fp32", "int8")]
    for free, options in ((model - 1, ()), *((2 * checkpoint - 1, each) for each in saving)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: usage._replace(free=free))
        outcome = command("finetune", "wide.json", "text.txt", *OPTIONS, *options)
        outcome.assert_refused("The output", "free")
        assert "loss" not in outcome.out and not Path("overbrim-output").exists()
    finetune("wide.json", output="fits")


def test_the_recorded_settings_repeat_the_run_from_anywhere(finetune, command, monkeypatch):
    out = finetune("base", "--lora", "--merge", "--lora-rank", 2, "--no-packing", "--seed", 3)
    assert re.search(r"step 2/2: .*, \d+% of the [CG]PU's speed, 0:00:00 left", out)
    recorded = yaml.safe_load(Path("out/finetune.yaml").read_text())
    assert (recorded["lora_alpha"], recorded["packing"], recorded["lr"]) == (4, False, 3e-3)
    card = Path("out/README.md").read_text()
    assert "Base model: base" in card and re.search(r"after: ([\d.]+)", out)[1] in card
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert command("finetune", "--config", "../out/finetune.yaml").status == 0
    assert_close(weights("overbrim-output"), weights("../out"), atol=0, rtol=0)
    assert "Record 1" in command("data", "--config", "../out/finetune.yaml").out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "model: base\nlr: 1e-3\nbatch-size: 03\nsteps: 9\nlora: yes\nlora_rank: 2\n"),
        (
            "a.toml",
            'model = "base"\nlr = 1e-3\nbatch_size = 3\nsteps = 9\nlora = true\nmerge = true',
        ),
    ],
)
def test_flags_take_precedence_over_the_file(command, name, text):
    Path(name).write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    flags = "--lr", 2e-3, "--epochs", 0.1, "--no-lora", "--seq-len", 32
    outcome = command("finetune", "base", "text.txt", "--config", name, *flags)
    assert outcome.status == 0, outcome.err
    found = yaml.safe_load(Path("overbrim-output/finetune.yaml").read_text())
    assert [found.get(k) for k in ("lr", "batch_size", "steps", "lora")] == [2e-3, 3, None, False]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "lr: 1\nstep: 3", "line 2: 'step' is not an option. Did you mean steps?"),
        ("a.yaml", "lr: 1\nlr: 2", "line 2: lr is set twice"),
        ("a.yaml", "steps: 1.5", "line 1: steps is wrong"),
        ("a.yaml", "lora:\n  rank: 2", "takes a single value"),
        ("a.yaml", "lr: [", "is not YAML"),
        ("a.yaml", "- lr", "one option a line"),
        ("a.yaml", "trust_remote_code: true", "give --trust-remote-code"),
        ("a.toml", "steps = true", "steps is wrong"),
        ("a.toml", "lr: 1", "is not TOML"),
        ("a.ini", "", ".yaml, .yml or .toml"),
    ],
)
def test_mistakes_in_the_file(command, name, text, message):
    Path(name).write_text(text)
    command("finetune", "base", "text.txt", "--config", name).assert_refused(name, message)


def test_samples_are_the_stock_librarys_and_leave_training_as_it_was(finetune):
    out = finetune("base", "--sample", "A sh", "--weights", "streamed", steps=30)
    finetune("base", "--weights", "streamed", output="plain", steps=30)
    assert_close(weights("out"), weights("plain"), atol=0, rtol=0)
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    reply = model.generate(torch.tensor([list(b"A sh")]), max_length=32, do_sample=False)[0, 4:]
    assert f"Sample after, for 'A sh': {bytes(reply.tolist()).decode()}" in out
    assert out.index("Sample before") < out.index("step 1/")


def test_utilization_counts_the_products_that_torch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 8, dtype=torch.long)).logits.sum().backward()
    found = Utilization(model, "fp32", torch.device("cpu"), 1)
    assert 8 * found.flops_per_token == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
