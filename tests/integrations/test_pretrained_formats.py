"""Published quantized formats, against dense twins that their own libraries dequantized."""

import json
import re
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import overbrim
from overbrim import lazy
from overbrim.engine import engine_of, find_prequantized
from overbrim.engine.preparation import quantizing
from overbrim.integrations import pretrained_files, stock_loaders
from tests.support.models import language_loss, tokens
from tests.support.published import FORMATS, declare, gpt_oss, qwen_moe, save_quantized
from tests.support.quantized import with_lora
from tests.support.small_sizes import counting_graphs
from tests.support.training import (
    ALL_ON_DISK,
    STREAMED,
    Loop,
    adamw,
    assert_same,
    on_ranks,
    prepare,
    train,
)
from tests.support.training_cases import Case

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "lora_alpha": 2}
stock = hf.AutoModelForCausalLM.from_pretrained


def quantized_slots(model):
    return [slot for slot in engine_of(model, "test").all_slots() if slot.chunk.quantized]


def assert_same_weights(model, twin):
    for name, wanted in twin.named_parameters():
        assert torch.equal(model.get_parameter(name).detach().cpu(), wanted.detach().cpu()), name


@pytest.mark.any_device
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gptq-ordered"])
def test_codes_are_kept_with_their_values(tmp_path, name, monkeypatch):
    monkeypatch.setattr(quantizing, "BLOCK_NUMEL", 5000)  # Parts end inside an expert.
    twin = stock(save_quantized(tmp_path, name) / "dense")
    assert_same_weights(overbrim.materialize(overbrim.from_pretrained(tmp_path)), twin)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stored dense")
        model, _ = prepare(overbrim.from_pretrained(tmp_path), precision="bf16", **STREAMED)
    assert_same_weights(model, twin)
    slots = quantized_slots(model)
    assert len(slots) == (2 if name == "mxfp4" else 6)
    stored = sum(chunk.shard.weights.nbytes for chunk in {slot.chunk for slot in slots})
    assert 8 * stored / sum(s.numel for s in slots) == pytest.approx(FORMATS[name][3], abs=0.01)


def test_the_twin_of_gpt_oss_is_what_transformers_loads(tmp_path):
    theirs = stock(
        save_quantized(tmp_path, "mxfp4"), quantization_config=hf.Mxfp4Config(None, True)
    )
    assert_same_weights(overbrim.materialize(overbrim.from_pretrained(tmp_path)), theirs)


def test_columns_in_activation_order_keep_their_values_densely(tmp_path):
    twin = stock(save_quantized(tmp_path, "gptq-ordered") / "dense")
    with pytest.warns(UserWarning, match="6 quantized matrices.*stored dense"):
        model, _ = prepare(overbrim.from_pretrained(tmp_path), precision="bf16")
    assert_same_weights(model, twin)


def test_fused_fp8_stacks_that_the_loader_transposes_keep_their_codes(tmp_path):
    """Qwen3-VL's files hold them as (experts, in, out)."""
    text = {"hidden_size": 64, "moe_intermediate_size": 192, "num_experts": 3, "vocab_size": 64}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": []}
    config = hf.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    hf.Qwen3VLMoeForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path)
    weights, wanted = load_file(tmp_path / "model.safetensors"), {}
    for key in [key for key in weights if ".experts." in key]:
        codes = (weights[key].mT * 1000).contiguous().to(torch.float8_e4m3fn)
        scales = torch.rand(3, codes.size(1) // 64, codes.size(2) // 64)
        weights |= {key: codes, f"{key}_scale_inv": scales}
        wanted[key] = (codes.float() * torch.kron(scales, torch.ones(1, 64, 64))).mT.bfloat16()
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    declare(tmp_path, {"quant_method": "fp8", "weight_block_size": [64, 64]})
    model, _ = prepare(overbrim.from_pretrained(tmp_path), precision="bf16")
    assert len(quantized_slots(model)) == len(wanted) == 2
    for key, values in wanted.items():
        assert torch.equal(model.get_parameter(key).detach().cpu(), values)


def test_a_stack_is_read_once_and_an_expert_at_a_time(tmp_path):
    model, sizes = overbrim.from_pretrained(save_quantized(tmp_path, "mxfp4")), []
    read_into = pretrained_files._WeightFile.read_into

    def record(file, buffer, offset):
        sizes.append(buffer.nbytes)
        read_into(file, buffer, offset)

    with mock.patch.object(pretrained_files._WeightFile, "read_into", record):
        parts = list(find_prequantized(model.model.layers[0].mlp.experts.gate_up_proj).read())
    assert sizes == [128 * 192 // 2, 128 * 192 // 32] * 3 and len(parts) == 3


def test_a_dense_stack_is_quantized_without_being_computed_whole(tmp_path, monkeypatch):
    """The loader joins its experts, and the cast to bf16 comes before the rounding."""
    qwen_moe().save_pretrained(tmp_path)
    twin, _ = prepare(stock(tmp_path, dtype=torch.bfloat16), precision="bf16", quantize="mxfp4")
    model, compute = overbrim.from_pretrained(tmp_path, dtype=torch.bfloat16), lazy.compute
    computed = []
    monkeypatch.setattr(lazy, "compute", lambda t: computed.append(t.dim()) or compute(t))
    monkeypatch.setattr(pretrained_files, "blocks", partial(pretrained_files.blocks, numel=5000))
    prepare(model, precision="bf16", quantize="mxfp4")
    assert max(computed) == 2
    assert_same_weights(model, twin)


def _adapted(load, folder):
    model = load(folder)
    torch.manual_seed(0)
    return with_lora(model, **EXPERTS).train()


def check_training(folder, options):
    ours = Case("", "", partial(_adapted, overbrim.from_pretrained, folder), language_loss)
    plain = Case("", "", partial(_adapted, stock, folder / "dense"), language_loss)
    with counting_graphs():
        run = train(ours, Loop(steps=2), options)
    assert_same(run, train(plain, Loop(steps=2)))


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("name", "count", "options"),
    [
        ("mxfp4", 1, {}),
        ("mxfp4", 2, STREAMED | {"activations": "recompute"}),
        ("mxfp4", 1, STREAMED | {"activations": "offload", "compile": True}),
        ("packed-mxfp4", 2, ALL_ON_DISK),
        ("awq", 2, STREAMED),
    ],
)
def test_adapters_train_as_on_the_dense_twin(ranks, tmp_path, name, count, options):
    on_ranks(ranks, count, check_training, save_quantized(tmp_path, name, torch.float32), options)


@pytest.mark.parametrize("name", ["mxfp4", "gptq"])
def test_adapters_resume_and_load_in_stock_libraries(tmp_path, name):
    base = save_quantized(tmp_path / "base", name, torch.float32)
    ids = tokens(torch.Generator().manual_seed(0))
    runs = [_adapted(overbrim.from_pretrained, base) for _ in range(2)]
    first, (model, optimizer) = (prepare(each, adamw(each)) for each in runs)
    first[0](input_ids=ids, labels=ids).loss.backward()
    first[1].step()
    overbrim.save(tmp_path / "saved", *first)
    overbrim.load(tmp_path / "saved", model, optimizer)
    wanted = first[0](input_ids=ids).logits
    overbrim.export(tmp_path / "adapter", model)
    overbrim.export(tmp_path / "merged", model, merge=True)
    adapted = peft.PeftModel.from_pretrained(stock(base / "dense"), tmp_path / "adapter")
    for each in (adapted, stock(tmp_path / "merged")):
        torch.testing.assert_close(each.to(ids.device)(input_ids=ids).logits, wanted)


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("mxfp4", hf.Mxfp4Config(dequantize=True)),
        ("fp8", hf.FineGrainedFP8Config(dequantize=True)),
        ("awq", {"dequantize": True}),
    ],
)
def test_a_dense_copy_trains_in_full(tmp_path, name, asked):
    save_quantized(tmp_path, name, torch.float32)
    load = partial(overbrim.from_pretrained, tmp_path, quantization_config=asked)
    ours, plain = (
        Case("", "", f, language_loss) for f in (load, partial(stock, tmp_path / "dense"))
    )
    loop = Loop(steps=2, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1))
    assert_same(train(ours, loop, STREAMED), train(plain, loop))


def test_the_option_for_a_dense_copy_is_checked(tmp_path):
    load = partial(overbrim.from_pretrained, save_quantized(tmp_path, "int4-32"))
    model = load(
        quantization_config=hf.CompressedTensorsConfig(run_compressed=False, dequantize=True)
    )
    assert not any(map(find_prequantized, model.parameters())) and model.dtype == torch.bfloat16
    with pytest.raises(overbrim.InvalidInput, match="quantization_config is for mxfp4"):
        load(quantization_config=hf.Mxfp4Config(dequantize=True))
    with pytest.raises(overbrim.Unsupported, match="dequantize=True"):
        load(quantization_config=hf.Mxfp4Config())
    with pytest.raises(overbrim.Unsupported, match=r"cannot be trained.*'dequantize': True"):
        prepare(model := load(), adamw(model))


def test_the_stock_loader_under_run_gives_a_lazy_dense_copy(tmp_path):
    twin = stock(save_quantized(tmp_path, "mxfp4") / "dense")
    with stock_loaders.replacing(stock_loaders.for_transformers()):
        kept = stock(tmp_path)
        dense = stock(tmp_path, quantization_config=hf.Mxfp4Config(dequantize=True))
    assert any(map(find_prequantized, kept.parameters()))
    assert all(lazy.is_lazy(p) and not find_prequantized(p) for p in dense.parameters())
    assert_same_weights(prepare(dense, adamw(dense), precision="bf16")[0], twin)


def test_quantizing_gpt_oss_makes_the_groups_of_its_files(tmp_path):
    """Groups in any other direction would round these values."""
    twin = stock(save_quantized(tmp_path, "mxfp4") / "dense")
    for folder in (tmp_path, tmp_path / "dense"):
        model, _ = prepare(overbrim.from_pretrained(folder), precision="bf16", quantize="mxfp4")
        assert len(quantized_slots(model)) == 6
        assert_same_weights(model.model.layers[0].mlp, twin.model.layers[0].mlp)


def test_quantizing_stacks_that_are_no_whole_bands():
    model = gpt_oss(intermediate_size=23).requires_grad_(False)
    before = model.model.layers[0].mlp.experts.down_proj.clone()
    after = prepare(model, quantize="mxfp4")[0].model.layers[0].mlp.experts.down_proj.cpu()
    assert 0.05 < (after - before).norm() / before.norm() < 0.13


def test_modelopt_may_declare_itself_in_a_file_of_its_own(tmp_path):
    twin = stock(save_quantized(tmp_path, "modelopt") / "dense")
    declare(tmp_path, None)
    with pytest.raises(overbrim.Unsupported, match="declares no quantization"):
        overbrim.from_pretrained(tmp_path)
    own = tmp_path / "hf_quant_config.json"
    own.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}), "utf-8-sig")
    assert_same_weights(overbrim.materialize(overbrim.from_pretrained(tmp_path)), twin)
    own.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(overbrim.Unsupported, match="modelopt and quant_algo='NVFP4_AWQ'"):
        overbrim.from_pretrained(tmp_path)
    own.write_text("{")
    with pytest.raises(overbrim.InvalidInput, match=r"Cannot read .*hf_quant_config\.json"):
        overbrim.from_pretrained(tmp_path)


def test_a_text_config_alone_may_declare_it(tmp_path):
    """As Kimi K2.5's does."""
    twin = stock(save_quantized(tmp_path, "int4-32") / "dense")
    declare(tmp_path, None)
    declare(tmp_path, FORMATS["int4-32"][2], ["inner_config"])
    assert_same_weights(overbrim.materialize(overbrim.from_pretrained(tmp_path)), twin)
    declare(tmp_path, {"quant_method": "mxfp4"})
    with pytest.raises(overbrim.Unsupported, match="compressed-tensors and mxfp4"):
        overbrim.from_pretrained(tmp_path)


def _group(**weights):
    return {"config_groups": {"0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gptq", {"bits": 3}, "gptq and bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("awq", {"version": "gemv"}, "awq and version='gemv'"),
        ("int4-32", {"format": "marlin-24"}, "format='marlin-24'"),
        ("int4-32", {"transform_config": {"config_groups": {}}}, "a transform_config"),
        ("int4-32", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("int4-32", _group(num_bits=2), "num_bits=2"),
        ("int4-32", _group(num_bits=8, symmetric=False), "symmetric=False"),
        ("int4-32", {"config_groups": ["Linear"]}, "malformed"),
        ("int4-32", {"ignore": ["re:("]}, "malformed"),
        ("fp8", {"weight_block_size": [0, 128]}, "malformed"),
    ],
)
def test_unreadable_settings_are_refused_before_any_weights_are_sought(
    tmp_path, name, change, words
):
    hf.LlamaConfig().save_pretrained(tmp_path)
    declare(tmp_path, FORMATS[name][2] | change)
    with pytest.raises(overbrim.OverbrimError, match=words):
        overbrim.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["mxfp4", "modelopt", "nvfp4", "int4-32-zeros", "gptq-ordered"])
def test_a_missing_or_misshapen_tensor_is_refused(tmp_path, name):
    path = Path(save_quantized(tmp_path, name), "model.safetensors")
    weights = load_file(path)
    own = "experts.down_proj_" if name == "mxfp4" else "o_proj."
    for key in (k for k in weights if own in k and not re.search("bias|input", k)):
        others = {k: v for k, v in weights.items() if k != key}
        for damaged in (others, others | {key: weights[key].new_zeros(3, 5)}):
            save_file(damaged, path, {"format": "pt"})
            with pytest.raises(overbrim.OverbrimError, match=own[:-1]):
                overbrim.from_pretrained(tmp_path)


def test_scales_of_activations_that_would_change_the_result_are_refused(tmp_path):
    path = Path(save_quantized(tmp_path, "modelopt"), "model.safetensors")
    smoothing = {"model.layers.0.self_attn.o_proj.pre_quant_scale": torch.rand(128)}
    save_file(load_file(path) | smoothing, path, {"format": "pt"})
    with pytest.raises(overbrim.Unsupported, match="pre_quant_scale"):
        overbrim.from_pretrained(tmp_path)
