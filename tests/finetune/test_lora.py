"""Which layers ``--lora`` adapts, and the check of what ``--merge`` wrote."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch.testing import assert_close

from overbrim import InvalidInput
from overbrim.checkpoints import merging
from overbrim.finetune import architectures
from overbrim.finetune.lora import Lora, adapted_names
from tests.finetune import small_models
from tests.finetune.plain import LLAMA

STACKS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
SHARED = {f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}


def adapt(kind, targets):
    model = small_models.build(kind)
    architectures.restrict_to_text(model)
    lora = Lora(rank=2, alpha=4, targets=tuple(targets.split(",")))
    return lora.apply(model, lora.choose_targets(model), torch.device("cpu"))


@pytest.mark.parametrize(
    ("kind", "targets", "expected"),
    [
        ("gpt_oss", "gate_up_proj,down_proj", STACKS),
        ("gpt_oss", "gate_proj,up_proj,down_proj", STACKS),
        ("gpt_oss", "router,q_proj", {"mlp.router.weight", "self_attn.q_proj"}),
        ("mixtral", "w1,w2,w3", STACKS),
        ("qwen2_moe", "experts", STACKS),
        ("qwen2_moe", "gate_proj,up_proj,down_proj", STACKS | SHARED),
        ("qwen2_moe", "shared_expert.up_proj", {"mlp.shared_expert.up_proj"}),
        ("qwen2_moe", "experts.down_proj", {"mlp.experts.down_proj"}),
    ],
)
def test_experts_answer_to_their_fused_and_their_usual_names(kind, targets, expected):
    assert set(adapted_names(adapt(kind, targets))) == expected


def test_a_name_reaches_no_tower_and_no_other_block():
    model = adapt("llava", "q_proj,layers.1.mlp.up_proj")
    found = {name.partition(".layers.")[2] for name in model.targeted_module_names}
    assert found == {"1.mlp.up_proj", *(f"{layer}.self_attn.q_proj" for layer in range(4))}
    assert all("language_model" in name for name in model.targeted_module_names)
    model = adapt("gpt_oss", "layers.1.mlp.experts.down_proj")
    assert model.targeted_parameter_names == ["model.layers.1.mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("kind", "targets", "message"),
    [
        ("llama", "q_proj,kproj", "'kproj'.*k_proj"),
        ("llava", "fc1", "language model does not have"),
        ("gpt_oss", "up_proj", "half of mlp.experts.gate_up_proj"),
        ("mamba", "out_proj", "PEFT cannot adapt"),
    ],
)
def test_wrong_targets_are_refused(kind, targets, message):
    with pytest.raises(InvalidInput, match=message):
        adapt(kind, targets)


def test_a_run_that_release_0_2_saved_keeps_its_adapters(command, tmp_path):
    """That release gave this model's router an adapter. The last file is from its own resume."""
    pytest.importorskip("peft", "0.19", "older releases take no experts for all-linear")
    shutil.copytree(Path(__file__).parent / "lora-run-0.2", tmp_path, dirs_exist_ok=True)
    options = "base sums.jsonl --output run --lora --lora-rank 2 --seq-len 32 --lr 1e-2 --warmup 0"
    options += " --precision fp32 --save-every 2 --resume --steps"
    for steps in (3, 4):  # By way of a checkpoint of the present source.
        assert "mlp.gate.weight" in command("finetune", *options.split(), steps).out
    expected = load_file("adapter-at-step-4.safetensors")
    assert_close(load_file("run/adapter_model.safetensors"), expected, atol=1e-5, rtol=0)


def test_a_half_precision_run_of_release_0_2_merges_into_the_exact_source(command, tmp_path):
    shutil.copytree(Path(__file__).parent / "lora-run-0.2", tmp_path, dirs_exist_ok=True)
    options = "llama sums.jsonl --output bf16-run --lora --lora-rank 2 --lora-targets q_proj"
    options += " --seq-len 32 --precision bf16 --save-every 1 --resume --merge --steps 2"
    assert command("finetune", *options.split()).status == 0
    source, merged = (load_file(f"{name}/model.safetensors") for name in ("llama", "bf16-run"))
    changed = [key for key in source if not torch.equal(source[key], merged[key])]
    assert changed == ["model.layers.0.self_attn.q_proj.weight"]


@pytest.mark.any_device
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_merged_model_that_differs_is_not_reported_as_written(command, monkeypatch, precision):
    hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, tie_word_embeddings=True)).save_pretrained("base")
    Path("text.txt").write_text("A short line of plain text.\n" * 30)
    options = "base text.txt --lora --merge --lora-targets q_proj,lm_head --lr 3e-2 --warmup 0"
    options += f" --steps 10 --save-every 10 --output out --precision {precision}"
    assert "agrees with the trained one" in command("finetune", *options.split()).out
    monkeypatch.setattr(merging, "_untie", lambda *_: None)
    outcome = command("finetune", *options.split(), "--resume")
    outcome.assert_refused("not the one that was trained", "out/adapter")
    assert "Wrote" not in outcome.out and not Path("out/model.safetensors").exists()
    assert Path("out/adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("kind", ["molmo2", "reformer", "ernie4_5_vl_moe"])
def test_models_with_demands_of_their_own_train_and_merge(command, kind):
    """Token types; an input that takes a gradient; two stacks that are renamed together."""
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip("this Transformers does not have the model")
    small_models.build(kind).save_pretrained("base")
    Path("text.txt").write_text("CAPITALS FIT THE VOCABULARY.\n" * 4)
    options = "--lora", "--merge", "--steps", 1, "--seq-len", 16
    outcome = command("finetune", "base", "text.txt", *options)
    assert "agrees with the trained one" in outcome.out, outcome.err
