"""The examples run, and the models that they export have learnt."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch import nn

from overbrim.bench.models import word_tokenizer
from overbrim.integrations.transformers import TrainerMixin
from tests.integrations.test_trainer import launched
from tests.support.training import on_ranks

ROOT = Path(__file__).parents[2]
ONE_AND_TWO = [pytest.param(1, marks=pytest.mark.any_device), 2]


def run(script, *arguments):
    with mock.patch.object(sys, "argv", [script, *map(str, arguments)]):
        return runpy.run_path(str(ROOT / script), run_name="__main__")


def accuracy(model, folder, inputs):
    model.load_state_dict(load_file(folder / "model.safetensors"))
    guesses = getattr(model, "layers", model)(inputs).argmax(1)
    return (guesses == (inputs[:, 0] > 0)).float().mean()


def _run(script, *arguments):
    run(script, *arguments)


@pytest.mark.parametrize("count", ONE_AND_TWO)
def test_bare_loop(ranks, tmp_path, count):
    on_ranks(ranks, count, launched, _run, "examples/bare_loop.py", tmp_path)
    layers = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(4)]
    inputs = torch.randn(32, 64, generator=torch.Generator().manual_seed(count - 1))
    assert accuracy(nn.Sequential(*layers, nn.Linear(64, 2)), tmp_path, inputs) > 0.9


@pytest.mark.any_device
def test_transformers_trainer(tmp_path):
    run("examples/transformers_trainer.py", tmp_path)
    tokens, model = torch.arange(16)[None], hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model(tokens, labels=tokens).loss < torch.tensor(64.0).log() - 0.5


@pytest.mark.any_device
def test_grpo_checks_answers_and_reports_its_reward(tmp_path, monkeypatch, capsys):
    """One step of a random model. The mixin stands in for ``overbrim run`` and its new process."""
    import trl

    monkeypatch.setenv("CI", "1")  # TRL then sends no telemetry.
    monkeypatch.setattr(trl, "GRPOTrainer", type("GRPO", (TrainerMixin, trl.GRPOTrainer), {}))
    sizes = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 16}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    word_tokenizer(100).save_pretrained(tmp_path / "model")
    example = run("examples/grpo.py", tmp_path / "out", tmp_path / "model", 1)
    assert re.search(r"Mean reward .*: \d\.\d\d -> \d\.\d\d", capsys.readouterr().out)
    assert (tmp_path / "out/model.safetensors").exists()
    assert example["correct"]([" 12.", " 123", " 40, 12", " it"], [12] * 4) == [1, 0, 0, 0]


def test_lightning_launches_its_own_ranks(tmp_path):
    script = ROOT / "examples/lightning_strategy.py"
    subprocess.run([sys.executable, script, tmp_path, "2"], check=True, timeout=300)
    model = runpy.run_path(str(script))["Classifier"]()
    inputs = torch.randn(256, 16, generator=torch.Generator().manual_seed(1))
    assert accuracy(model, tmp_path, inputs) > 0.8
    assert len(list(tmp_path.glob("checkpoints/*.ckpt/*/*/rank-*.json"))) == 2


def _accelerate(folder):
    AcceleratorState._reset_state(reset_partial_state=True)  # Other tests share this process.
    run("examples/accelerate_loop.py", folder, 1)
    with mock.patch.object(Accelerator, "print") as printed:
        example = run("examples/accelerate_loop.py", folder, 3)
    assert [call.args[0][-1] for call in printed.call_args_list] == ["2", "3"]

    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
    model, optimizer, loader = accelerator.prepare(*example["build"]())
    for _ in range(3):
        example["train_epoch"](accelerator, model, optimizer, loader)
    stock, ours = (
        accelerator.unwrap_model(model).state_dict(),
        load_file(folder / "model.safetensors"),
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5, check_device=False)


@pytest.mark.parametrize("count", ONE_AND_TWO)
def test_accelerate_loop_matches_stock_accelerate_across_a_resume(ranks, tmp_path, count):
    on_ranks(ranks, count, launched, _accelerate, tmp_path)


@pytest.mark.any_device
def test_the_benchmark_reports_every_lap(capsys):
    run("benchmarks/trainer.py", "--workload", "tiny", "--warmup", 1, "--laps", 2)
    assert "s a step (mean of 2)" in capsys.readouterr().out
