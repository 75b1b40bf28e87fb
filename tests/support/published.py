"""Small checkpoints in published quantized formats, each beside its dense twin.

A twin's values come from Transformers or compressed-tensors, where they can read the format.
"""

import json
from functools import partial

import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters import (
    AutoAWQConverter,
    ModelOptNvfp4Converter,
)
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.quantized import MATRICES

_SIZES = {"vocab_size": 256, "num_hidden_layers": 1, "num_experts_per_tok": 2, "head_dim": 32}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "hidden_size": 128}


def gpt_oss(**changes):
    sizes = _SIZES | {"intermediate_size": 96, "num_local_experts": 3} | changes
    return hf.GptOssForCausalLM(hf.GptOssConfig(**sizes))


def qwen_moe():
    """Its files hold each expert's three matrices, which the loader fuses into two stacks."""
    return hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**_SIZES, moe_intermediate_size=256, num_experts=3)
    )


def declare(folder, quantization, inside=()):
    holder = config = json.loads((folder / "config.json").read_text())
    for name in inside:
        holder = holder.setdefault(name, {})
    holder["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))


def _bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _words(*shape):
    return _bytes(*shape[:-1], 4 * shape[-1]).view(torch.int32)


def _scales(*shape, dtype=torch.float32, size=0.004):
    return ((1 + torch.rand(shape)) * size).to(dtype)


def _decompress(format, weights, tensors):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    return BaseCompressor.get_value_from_registry(format).decompress(tensors, scheme)["weight"]


def _beside(key, tensors):
    return {key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()}


def _mxfp4(key, shape):
    if len(shape) < 3:
        return None
    groups = shape[0], shape[2], shape[1] // 32
    blocks, scales = _bytes(*groups, 16), _bytes(*groups, low=117, high=122)
    stored = {f"{key}_blocks": blocks, f"{key}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales)


def _dequantized(codes, scales):
    if not hasattr(Fp8Dequantize, "_dequantize_one"):
        pytest.skip("this Transformers has no dequantization of one tensor, to compare with")
    return Fp8Dequantize(None)._dequantize_one(codes, scales)


def _fp8(key, shape, tile=(32, 64)):
    codes = (torch.randn(shape) * 30).to(torch.float8_e4m3fn)
    scales = _scales(*shape[:-2], shape[-2] // tile[0], shape[-1] // tile[1], size=5e-4)
    values = _dequantized(codes, scales)
    return {key: codes, f"{key}_scale_inv": scales}, values


def _fp8_with_fp4_experts(key, shape):
    """DeepSeek-V4's layout."""
    if ".experts." not in key:
        return _fp8(key, shape)
    codes = _bytes(shape[0], shape[1] // 2).view(torch.int8)
    scales = _bytes(shape[0], shape[1] // 32, low=117, high=122).view(torch.float8_e8m0fnu)
    values = _dequantized(codes, scales)
    return _beside(key, {"weight": codes, "scale": scales}), values


def _compressed(format, weights, key, shape):
    (rows, columns), bits = shape, weights["num_bits"]
    groups = columns // weights.get("group_size", columns)
    if format == "pack-quantized":
        tensors = {"weight_packed": _words(rows, columns * bits // 32)}
        scales = _scales(rows, groups, dtype=torch.bfloat16, size=0.06 / 2**bits)
        tensors |= {"weight_shape": torch.tensor(shape), "weight_scale": scales}
        if not weights["symmetric"]:
            tensors["weight_zero_point"] = _words(rows // 8, groups)
    elif format == "float-quantized":
        tensors = {"weight": (torch.randn(shape) * 30).to(torch.float8_e4m3fn)}
        tensors["weight_scale"] = _scales(rows, 1, dtype=torch.bfloat16, size=5e-4)
    else:
        tensors = {"weight_packed": _bytes(rows, columns // 2)}
        tensors["weight_scale"] = _bytes(rows, groups, low=117, high=122)
    if format == "nvfp4-pack-quantized":
        tensors["weight_scale"] = _scales(rows, groups, dtype=torch.float8_e4m3fn, size=50)
        tensors["weight_global_scale"] = _scales(1, size=8000)
        tensors["input_global_scale"] = _scales(1)
    return _beside(key, tensors), _decompress(format, weights, tensors)


_NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}


def _modelopt(key, shape):
    tensors = {"weight": _bytes(shape[0], shape[1] // 2), "input_scale": _scales()}
    tensors["weight_scale"] = _scales(shape[0], shape[1] // 16, dtype=torch.float8_e4m3fn, size=50)
    # A power of two, so that the reference, which divides by its reciprocal, rounds no more.
    tensors["weight_scale_2"] = 2.0 ** -torch.randint(12, 15, ())
    converted = ModelOptNvfp4Converter(targets=["m"]).process(_beside("m.weight", tensors))
    converted = {name.removeprefix("m."): tensor for name, tensor in converted.items()}
    return _beside(key, tensors), _decompress("nvfp4-pack-quantized", _NVFP4, converted)


def _int4(group_size, symmetric):
    return {"num_bits": 4, "group_size": group_size, "strategy": "group", "symmetric": symmetric}


def _awq(key, shape):
    rows, columns = shape
    tensors = {"qweight": _words(columns, rows // 8), "qzeros": _words(columns // 64, rows // 8)}
    tensors["scales"] = _scales(columns // 64, rows, dtype=torch.float16)
    converted = AutoAWQConverter(group_size=64).process(_beside("m.weight", tensors))
    converted = {name.removeprefix("m."): tensor for name, tensor in converted.items()}
    converted["weight_scale"] = converted["weight_scale"].float()
    return _beside(key, tensors), _decompress("pack-quantized", _int4(64, False), converted)


def _gptq(key, shape, less=1, shuffled=False):
    """By the format's definition. Its first version stores each zero point ``less`` one."""
    rows, columns = shape
    codes, zeros = torch.randint(16, (columns, rows)), torch.randint(1, 16, (columns // 32, rows))
    scales = _scales(columns // 32, rows, dtype=torch.float16)
    group_of = (torch.randperm if shuffled else torch.arange)(columns) // 32
    tensors = {
        "qweight": sum(codes[at::8] << 4 * at for at in range(8)).int(),
        "qzeros": sum(zeros[:, at::8] - less << 4 * at for at in range(8)).int(),
        "scales": scales,
        "g_idx": group_of.int(),
    }
    return _beside(key, tensors), ((codes - zeros[group_of]) * scales[group_of].float()).T


def _compressed_case(format, weights, bits):
    declared = {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }
    return qwen_moe, partial(_compressed, format, weights), declared, bits


_FP8 = {"quant_method": "fp8", "weight_block_size": [32, 64]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_BY_ROW = {"strategy": "channel", "symmetric": True}
# A model, a writer of one matrix, the declaration, and the bits that a weight takes when stored.
FORMATS = {
    "mxfp4": (gpt_oss, _mxfp4, {"quant_method": "mxfp4"}, 4.25),
    "fp8": (qwen_moe, _fp8, _FP8, 8.5),
    "fp8-fused": (qwen_moe, _fp8, _FP8, 8.5),
    "fp8-fp4": (qwen_moe, _fp8_with_fp4_experts, _FP8 | {"expert_dtype": "fp4"}, 4.77),
    "modelopt": (qwen_moe, _modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5625),
    "nvfp4": _compressed_case("nvfp4-pack-quantized", _NVFP4, 4.5625),
    "packed-mxfp4": _compressed_case(
        "mxfp4-pack-quantized", _NVFP4 | {"group_size": 32, "strategy": "group"}, 4.25
    ),
    "int4-32": _compressed_case("pack-quantized", _int4(32, True), 4.5),
    "int4-32-zeros": _compressed_case("pack-quantized", _int4(32, False), 4.75),
    "int4-128": _compressed_case("pack-quantized", _int4(128, True), 4.125),
    "int4-128-zeros": _compressed_case("pack-quantized", _int4(128, False), 4.1875),
    "int4-rows": _compressed_case("pack-quantized", _BY_ROW | {"num_bits": 4}, 4.125),
    "int8-rows": _compressed_case("pack-quantized", _BY_ROW | {"num_bits": 8}, 8.5),
    "fp8-rows": _compressed_case(
        "float-quantized", _BY_ROW | {"num_bits": 8, "type": "float"}, 8.5
    ),
    "awq": (qwen_moe, _awq, {"quant_method": "awq", "bits": 4, "group_size": 64}, 4.375),
    "gptq": (qwen_moe, _gptq, _GPTQ, 4.75),
    "gptq-v2": (qwen_moe, partial(_gptq, less=0), _GPTQ | {"checkpoint_format": "gptq_v2"}, 4.75),
    "gptq-ordered": (qwen_moe, partial(_gptq, shuffled=True), _GPTQ | {"desc_act": True}, 16),
}


def save_quantized(folder, name, dtype=torch.bfloat16):
    """Write a checkpoint to ``folder``, and its twin to ``dense`` inside it."""
    build, write, declared, _ = FORMATS[name]
    torch.manual_seed(0)
    model = build().to(dtype)
    for each in (folder, folder / "dense"):
        model.save_pretrained(each, save_original_format=name != "fp8-fused")
    stored, dense = (load_file(folder / "model.safetensors") for _ in range(2))
    for key, tensor in list(dense.items()):
        if MATRICES.search(key) and tensor.dim() > 1 and (found := write(key, tensor.shape)):
            del stored[key]
            stored |= found[0]
            dense[key] = found[1].to(dtype).contiguous()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(dense, folder / "dense" / "model.safetensors", {"format": "pt"})
    declare(folder, declared)
    return folder
