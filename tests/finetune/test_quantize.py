"""``--quantize`` in ``finetune`` and ``plan``."""

import json
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import overbrim
from overbrim.bench.measure import measure
from overbrim.bench.workloads import WORKLOADS, Shape
from tests.cli.test_plan import BATCH, figures, write_model
from tests.integrations.test_pretrained_quantized import save_in_fp8
from tests.support.published import declare, save_quantized
from tests.support.quantized import round_matrices, wide_llama
from tests.support.training import STREAMED, prepare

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
    command("plan", stored, *streamed[1:], "--quantize", "nf4").assert_refused("a second time")
    assert figures(command, stored, *BATCH) == figures(command, streamed[0], *BATCH)


@pytest.mark.parametrize("name", ["mxfp4", "modelopt", "int4-32-zeros", "gptq", "fp8-fp4"])
def test_plan_counts_the_bytes_that_prepare_stores(command, no_gpu, name):
    """With the weights' files, and with the config alone."""
    folder, dense = save_quantized(Path(name), name), Path(name, "dense")
    options = "--batch-size", 1, "--seq-len", 8, "--lora", "--weights", "streamed"

    def planned(model):
        return figures(command, model, *options, "--state", "host")["host_state_bytes"]

    def stored(model):
        model, _ = prepare(overbrim.from_pretrained(model), precision="bf16", **STREAMED)
        return overbrim.stats(model).host_bytes

    saved = pytest.approx(stored(dense) - stored(folder), rel=0.01)
    assert planned(dense) - planned(folder) == saved
    assert planned(folder / "config.json") == planned(folder)


@pytest.mark.parametrize("lora", [(), ("--lora", "--merge")])
def test_finetune_tunes_gpt_oss_as_its_dense_twin(finetune, lora):
    save_quantized(Path("oss"), "mxfp4", torch.float32)
    for model, output in (("oss", "ours"), ("oss/dense", "plain")):
        assert finetune(model, *lora, "--steps", 1, "--output", output).status == 0
    ours, plain = (load_file(f"{each}/model.safetensors") for each in ("ours", "plain"))
    torch.testing.assert_close(ours, plain)
    key = "model.layers.0.mlp.experts.down_proj"
    assert not torch.equal(ours[key], load_file("oss/dense/model.safetensors")[key])
    assert not hasattr(load("ours").config, "quantization_config")


def test_both_commands_name_an_unreadable_format_before_all_else(finetune, command):
    declare(Path("base"), {"quant_method": "hqq"})
    Path("base/model.safetensors").write_text("not read")
    result = finetune("base", "--lora")
    result.assert_refused("quantized with hqq")
    assert "Data:" not in result.out
    command("plan", "base", *BATCH).assert_refused("quantized with hqq")


def test_plan_proposes_quantizing(command, no_gpu):
    job = write_model(vocab_size=1000), "--batch-size", 1, "--seq-len", 64, "--lora"
    job += "--device-memory", "480MiB", "--host-memory", "300MiB"
    command("plan", *job).assert_refused("set quantize='nf4', which is lossy")
    assert figures(command, *job, "--quantize", "nf4")["peak_device_bytes"] < 480 << 20


@pytest.mark.any_device
def test_the_bench_trains_the_same_model_as_bitsandbytes():
    shape = Shape.of("llama", (64, 128, 2, 2, 1, 64))
    tiny = replace(WORKLOADS["tiny"], shape=shape, lora_rank=4, quantize="nf4", seq_len=16)
    theirs, ours = {}, {}
    measure("bitsandbytes", tiny, 1, 1, theirs.update)
    measure("overbrim", tiny, 1, 1, ours.update)
    tolerance = 1e-2 if torch.cuda.is_available() else 1e-5
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=tolerance)
    assert ours["losses"][1] < ours["losses"][0]
