"""``--quantize`` in ``finetune`` and ``plan``."""

import json
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from overbrim.bench.measure import measure
from overbrim.bench.workloads import WORKLOADS, Shape
from tests.cli.test_plan import BATCH, figures, write_model
from tests.integrations.test_pretrained_quantized import save_in_fp8
from tests.support.quantized import round_matrices, wide_llama

OPTIONS = ("text.txt", "--lr", 3e-3, "--precision", "fp32", "--warmup", 0, "--seq-len", 16)


@pytest.fixture
def finetune(command):
    Path("text.txt").write_text("A short line of plain text.\n" * 20)
    torch.manual_seed(0)
    wide_llama(vocab_size=256, num_hidden_layers=1).save_pretrained("base")
    return lambda model, *options: command("finetune", model, *OPTIONS, *options)


def load(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def test_finetune_equals_lora_on_the_rounded_model_across_a_resume(finetune):
    round_matrices(load("base"), "nf4").save_pretrained("rounded")
    assert finetune("rounded", "--lora", "--steps", 2, "--output", "plain").status == 0
    options = "--lora", "--output", "out", "--save-every", 1, "--quantize"
    assert finetune("base", *options, "nf4", "--steps", 1).status == 0
    finetune("base", *options, "int8", "--resume").assert_refused("was nf4, but is int8")
    assert finetune("base", *options, "nf4", "--steps", 2, "--resume", "--merge").status == 0
    wanted = peft.PeftModel.from_pretrained(load("rounded"), "plain").merge_and_unload()
    torch.testing.assert_close(load("out").state_dict(), wanted.state_dict(), rtol=0, atol=1e-5)
    assert "quantize: nf4" in Path("out/finetune.yaml").read_text()


def test_finetune_merges_a_quantized_checkpoint_with_the_heads_it_skips(finetune, monkeypatch):
    monkeypatch.setattr(hf.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", ["^mtp"])
    save_in_fp8(Path("fp8"), load("base"))
    head = {"mtp.weight": torch.ones(16, 64).to(torch.float8_e4m3fn)}
    head["mtp.weight_scale_inv"] = torch.full((1, 1), 0.25)
    save_file(load_file("fp8/model.safetensors") | head, "fp8/model.safetensors")
    finetune("fp8", "--steps", 1).assert_refused("cannot be trained", "--lora")
    assert finetune("fp8", "--lora", "--merge", "--steps", 1, "--output", "out").status == 0
    wanted = peft.PeftModel.from_pretrained(load("fp8/dense"), "out/adapter").merge_and_unload()
    wanted = wanted.state_dict() | {"mtp.weight": torch.full((16, 64), 0.25)}
    torch.testing.assert_close(load_file("out/model.safetensors"), wanted)
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())


def test_bad_flags_are_refused(finetune, command):
    finetune("base", "--quantize", "nf4").assert_refused("--quantize need --lora")
    finetune("base", "--lora", "--quantize", "q4").assert_refused("nf4, int8, fp8")
    command("plan", "base", *BATCH, "--quantize", "nf4").assert_refused("--quantize need --lora")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_plan_counts_each_formats_bytes(command, no_gpu):
    streamed = write_model(), *BATCH, "--lora", "--weights", "streamed"
    dense = figures(command, *streamed, "--state", "host")["host_state_bytes"]
    numel = 4 * (4 * 2048 + 3 * 8192) * 2048
    for kind, nbytes in {"nf4": 0.5625, "fp8": 1.0625}.items():
        found = figures(command, *streamed, "--state", "host", "--quantize", kind)
        assert found["host_state_bytes"] == pytest.approx(dense - (2 - nbytes) * numel, rel=1e-3)
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    stored = write_model("stored", quantization_config=declared)
    assert figures(command, stored, *streamed[1:], "--state", "host") == found
    command("plan", stored, *BATCH).assert_refused("quantized already", "--lora")


def test_plan_proposes_quantizing(command, no_gpu):
    job = write_model(vocab_size=1000), "--batch-size", 1, "--seq-len", 64, "--lora"
    job += "--device-memory", "480MiB", "--host-memory", "300MiB"
    command("plan", *job).assert_refused("set quantize='nf4', which is lossy")
    assert figures(command, *job, "--quantize", "nf4")["peak_device_bytes"] < 480 << 20


@pytest.mark.any_device
def test_the_bench_trains_the_same_model_as_bitsandbytes():
    tiny = replace(WORKLOADS["tiny"], shape=Shape(64, 128, 2, 2, 1, 64), qlora_rank=4, seq_len=16)
    theirs, ours = {}, {}
    measure("bitsandbytes", tiny, 1, 1, theirs.update)
    measure("overbrim", tiny, 1, 1, ours.update)
    tolerance = 1e-2 if torch.cuda.is_available() else 1e-5
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=tolerance)
    assert ours["losses"][1] < ours["losses"][0]
