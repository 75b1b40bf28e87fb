"""Present a quantized checkpoint to the stock loader as a dense one, whose codes can be found.

Every format here holds levels times scales, as ``Codec`` does. So the codes are copied, and neither
the format's own library nor a second rounding is needed. This file knows the tensors' names and
layouts.
"""

import json
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from overbrim.chunks.quantized import QuantizedLoader
from overbrim.errors import InvalidInput, Unsupported
from overbrim.integrations import pretrained_codes as loaders
from overbrim.integrations.pretrained_codes import Index, Int4Matrix, expect, unpack_nibbles
from overbrim.integrations.pretrained_declared import READABLE, Quantization
from overbrim.integrations.pretrained_files import read_part
from overbrim.lazy import compute, deferred

_STATE = ".quant_state.bitsandbytes__"
_CODE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
# Names that only a quantized checkpoint has.
_MARKS = re.compile(
    rf"{_STATE}|(\.SCB|_scale_inv|\.weight_scale_2|\.weight_packed|\.qweight|proj_blocks)$"
)
# Left over, these would change a result: scales with no codes, or ones that apply to activations.
_STRAYS = re.compile(
    r"(_scale_inv|weight_scale|weight_g_idx|proj_scales|\.qzeros"
    r"|pre_quant_scale|\.(act|gelu\w*)\.scales)$"
)
# Matmuls run in the working dtype, so these have no use.
_ACTIVATION_SCALES = (
    *("activation_scale", "input_scale", "input_global_scale", "input_zero_point"),
    *("output_scale", "k_scale", "v_scale", "qscale_act"),
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its eight columns

_Tensors = dict[str, Tensor]


def as_dense(
    source: str,
    weights: Mapping[str, Tensor],
    declared: Quantization | None,
    *,
    keep_codes: bool = True,
) -> _Tensors:
    """Replace each matrix's codes and scales with one lazy floating-point tensor.

    Without ``keep_codes`` it is an ordinary one, which ``prepare`` stores dense and may train.
    """
    left, dense = dict(weights), {}
    if declared is None:
        for key in (key for key in left if _MARKS.search(key) or _scale_key(key, left)):
            raise Unsupported(
                f"{key} in {source} belongs to a quantized matrix, but its config declares no "
                "quantization. Put its quantization_config back."
            )
        return left
    for key in filter(left.__contains__, weights):
        try:
            found = _take_matrix(key, left, declared)
        except Unsupported as error:
            raise Unsupported(f"Cannot read {key} in {source}. {error}. {READABLE}") from None
        except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
            raise InvalidInput(
                f"The quantized tensors around {key} in {source} are incomplete or do not fit "
                f"each other ({error!r}). Download or copy the model again."
            ) from error
        if found is not None:
            name, loader = found
            load = loader if keep_codes else loader.read_values
            dense[name] = deferred(load, loader.shape, loader.dtype)
            prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            for ending in _ACTIVATION_SCALES:
                left.pop(prefix + ending, None)
    _refuse_leftovers(source, left)
    return left | dense


def has_codes(weights: Mapping[str, Tensor]) -> bool:
    """Return whether any tensor has a name that only a quantized checkpoint has."""
    return any(map(_MARKS.search, weights))


def _refuse_leftovers(source: str, left: _Tensors) -> None:
    for key, tensor in left.items():
        if tensor.dtype in _CODE_DTYPES and key.endswith(("weight", "proj")):
            raise Unsupported(f"{key} in {source} is {tensor.dtype}, with no scales. {READABLE}")
    for key in filter(_STRAYS.search, left):
        raise Unsupported(
            f"{key} in {source} belongs to no matrix that Overbrim can read: the files are "
            f"incomplete, or it applies to activations. {READABLE}"
        )


def refuse_transposed(source: str, model: nn.Module, declared: Quantization | None) -> None:
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    if declared and transposed and declared.method in ("bitsandbytes", "gptq", "awq"):
        raise Unsupported(
            f"{declared.method} saved the Conv1D layers of {source} transposed. Use the "
            "unquantized checkpoint, with Config(quantize='nf4') or 'int8'."
        )


def _take_matrix(
    key: str, left: _Tensors, declared: Quantization
) -> tuple[str, QuantizedLoader] | None:
    """If ``key`` marks a quantized matrix, remove its tensors from ``left``, and name it."""
    if _STATE in key:
        name = key.partition(_STATE)[0]
        state = json.loads(bytes(compute(left.pop(key)).tolist()))
        return name, loaders.bitsandbytes_4bit(name, state, lambda end: left.pop(name + end))
    if key.endswith(".SCB"):
        name = key.removesuffix("SCB") + "weight"
        if (layout := left.pop(f"{name}_format", None)) is not None and compute(layout).item():
            raise Unsupported("It is in a tiled layout of early bitsandbytes")
        codes = left.pop(name)
        return name, loaders.eight_bit(codes, left.pop(key), (1, codes.shape[-1]), 1 / 127)
    if key.endswith("_blocks") and left[key].dtype == torch.uint8:
        name = key.removesuffix("_blocks")
        codes = left.pop(key).flatten(-2)
        return name, loaders.mxfp4(codes, left.pop(f"{name}_scales"), transpose=True)
    if key.endswith("_packed") and declared.method == "compressed-tensors":
        name = key.removesuffix("_packed")
        return name, _compressed(name, left, declared)
    if key.endswith(".qweight") and declared.method in ("gptq", "awq"):
        module = key.removesuffix(".qweight")
        return f"{module}.weight", _gptq_or_awq(module, left, declared)
    if (scale_key := _scale_key(key, left)) is not None:
        return key, _scaled(key, left.pop(key), left.pop(scale_key), left, declared)
    return None


def _scale_key(key: str, left: _Tensors) -> str | None:
    """Return the name of the scales of codes that keep their weight's own name, if they are so."""
    if left[key].dtype not in _CODE_DTYPES:
        return None
    names = [f"{key}_scale_inv", f"{key}_scale"]
    if key.endswith(".weight"):
        names += [key.removesuffix("weight") + ending for ending in ("scale", "qscale_weight")]
    return next(filter(left.__contains__, names), None)


def _scaled(
    name: str, codes: Tensor, scales: Tensor, left: _Tensors, declared: Quantization
) -> QuantizedLoader:
    if (factor := left.pop(f"{name}_scale_2", None)) is not None:
        return loaders.nvfp4(codes, scales, factor, divides=False)
    if codes.dtype == torch.int8 and declared.method == "fp8":  # DeepSeek-V4's experts
        return loaders.mxfp4(codes, scales)
    _drop_symmetric_zeros(name, left)
    return loaders.eight_bit(codes, scales, declared.tile)


def _drop_symmetric_zeros(name: str, left: _Tensors) -> None:
    """Early compressed-tensors wrote zero points for symmetric weights too."""
    zeros = left.pop(f"{name}_zero_point", None)
    if zeros is not None and compute(zeros).float().any():
        raise Unsupported("It has zero points, which Overbrim reads only for 4-bit integers")


def _optional(prefix: str, ending: str, left: _Tensors, declared: Quantization) -> Tensor | None:
    key = prefix + ending
    return left.pop(key) if key in left or ending in declared.required else None


def _compressed(name: str, left: _Tensors, declared: Quantization) -> QuantizedLoader:
    """Read the packed formats of compressed-tensors."""
    words, scales = left.pop(f"{name}_packed"), left.pop(f"{name}_scale")
    sizes = left.pop(f"{name}_shape", None)
    if words.dtype == torch.uint8:
        _drop_symmetric_zeros(name, left)
        if (factor := left.pop(f"{name}_global_scale", None)) is None:
            return loaders.mxfp4(words, scales)
        return loaders.nvfp4(words, scales, factor, divides=True)
    if sizes is None:
        raise KeyError(f"{name}_shape")
    *stack, rows, columns = shape = tuple(compute(sizes).tolist())
    if words.shape == (*stack, rows, columns / 4) and words.dtype == torch.int32:
        _drop_symmetric_zeros(name, left)
        signed = (words.view(torch.uint8) ^ 128).view(torch.int8)  # Stored with 128 added.
        return loaders.eight_bit(signed, scales, declared.tile)
    expect(words, (*stack, rows, -(-columns // 8)), torch.int32)
    if scales.numel() == 1:
        scales = scales.reshape(1).expand(*stack, rows, 1)
    expect(scales, (*stack, rows, scales.shape[-1]))
    zeros, group_of = (
        _optional(f"{name}_", end, left, declared) for end in ("zero_point", "g_idx")
    )
    packed_zeros = zeros is not None and zeros.dtype == torch.int32  # They run down the columns.
    if zeros is not None:
        expect(zeros, (*stack, -(-rows // 8) if packed_zeros else rows, scales.shape[-1]))

    def read(index: Index) -> Int4Matrix:
        points = None if zeros is None else read_part(zeros[index])
        if points is not None and packed_zeros:
            points = unpack_nibbles(points.T.contiguous()).T[:rows].to(torch.int8) - 8
        points = None if points is None else points.to(torch.int8)
        return Int4Matrix(read_part(words[index]), read_part(scales[index]), points)

    return loaders.int4(shape, read, scales, group_of, zeros=zeros is not None)


def _gptq_or_awq(module: str, left: _Tensors, declared: Quantization) -> QuantizedLoader:
    """Both store (in, out). A word of GPTQ's codes holds eight inputs, and of AWQ's outputs."""
    words, zeros, scales = (left.pop(f"{module}.{end}") for end in ("qweight", "qzeros", "scales"))
    (groups, rows), is_awq = scales.shape, declared.method == "awq"
    columns = len(words) if is_awq else 8 * len(words)
    expect(words, (len(words), rows // 8 if is_awq else rows), torch.int32)
    expect(zeros, (groups, rows // 8), torch.int32)
    layout = declared.fields.get("checkpoint_format") or declared.fields.get("format")

    def by_output(packed: Tensor) -> Tensor:
        nibbles = unpack_nibbles(packed)
        return (nibbles.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) if is_awq else nibbles).T

    def read(_: Index) -> Int4Matrix:
        codes, points = compute(words), compute(zeros)
        if is_awq:
            codes = by_output(codes)
            codes = (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)
        else:
            codes = codes.T.contiguous()
            if str(layout).lower() != "gptq_v2":  # The first version stores each one less.
                points += 0x11111111
        return Int4Matrix(codes, compute(scales).T, by_output(points).to(torch.int8) - 8)

    group_of = _optional(f"{module}.", "g_idx", left, declared)
    return loaders.int4((rows, columns), read, scales, group_of, zeros=True)
