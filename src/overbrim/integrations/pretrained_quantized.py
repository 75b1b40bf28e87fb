"""Present a quantized checkpoint to the stock loader as a dense one, whose codes can be found.

bitsandbytes' 4-bit and 8-bit files and block-wise fp8 all hold levels times scales, as ``Codec``
does. So their codes are copied, and neither bitsandbytes nor a second rounding is needed.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.chunks.quantized import QuantizedLoader
from overbrim.errors import InvalidInput, Unsupported
from overbrim.kernels.quantized import BLOCK_NUMEL, Codec
from overbrim.lazy import compute, deferred

_FIELDS = ("quantization_config", "compression_config", "quantization")
_STATE = ".quant_state.bitsandbytes__"
_READABLE = "Use the unquantized checkpoint, or one in bitsandbytes' 4 or 8 bits or block-wise fp8."
_CODE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def _declarations(fields: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if name in _FIELDS and value and isinstance(value, Mapping):
            yield f"{path}{name}", value
        elif isinstance(value, Mapping):
            yield from _declarations(value, f"{path}{name}.")


def _method(declared: Mapping[str, Any]) -> str:
    older = declared.get("load_in_4bit") or declared.get("load_in_8bit")
    method = declared.get("quant_method") or ("bitsandbytes" if older else "an unnamed method")
    return str(getattr(method, "value", method))


def take_quantization(source: str, config: Any) -> Mapping[str, Any] | None:
    """Remove a config's quantization and return it, if it is one that can be read."""
    found = dict(_declarations(config.to_dict()))
    whole = found.get("quantization_config")
    for path, declared in found.items():
        what = f"{source} is quantized with {_method(declared)} (see {path} in its config)"
        if _method(declared) not in ("bitsandbytes", "fp8"):
            raise Unsupported(f"{what}, which Overbrim cannot read. {_READABLE}")
        if whole is None or _method(declared) != _method(whole):
            raise Unsupported(
                f"{what}, and Overbrim reads only a quantization_config at the top of config.json. "
                "Move it there, or use the unquantized checkpoint."
            )
    for path in found:
        *parents, name = path.split(".")
        holder = config
        for parent in parents:
            holder = holder[parent] if isinstance(holder, dict) else getattr(holder, parent)
        (holder if isinstance(holder, dict) else vars(holder)).pop(name, None)
    return whole


def declared_kind(declared: Mapping[str, Any]) -> str:
    """Return the value of ``Config.quantize`` that takes as many bytes as this quantization."""
    if _method(declared) == "fp8":
        return "fp8"
    return "nf4" if declared.get("load_in_4bit") else "int8"


def as_dense(
    source: str, weights: Mapping[str, Tensor], declared: Mapping[str, Any] | None
) -> dict[str, Tensor]:
    """Replace each matrix's codes and scales with one lazy fp32 tensor."""
    left, dense = dict(weights), {}
    for key in weights if declared else ():
        try:
            if (found := _take_matrix(key, left, declared or {})) is not None:
                name, loader = found
                dense[name] = deferred(loader, loader.shape, torch.float32)
        except (KeyError, ValueError, TypeError) as error:
            raise InvalidInput(
                f"The quantized tensors around {key} in {source} are incomplete or do not fit "
                f"each other ({error!r}). Download or copy the model again."
            ) from error
    for key, tensor in left.items():
        if not declared and (_STATE in key or key.endswith((".SCB", "weight_scale_inv"))):
            raise Unsupported(
                f"{key} in {source} belongs to a quantized matrix, but its config declares no "
                "quantization. Put its quantization_config back."
            )
        if declared and tensor.dtype in _CODE_DTYPES and key.endswith(("weight", "proj")):
            raise Unsupported(f"{key} in {source} is {tensor.dtype}, with no scales. {_READABLE}")
    return left | dense


def refuse_transposed(source: str, model: nn.Module, declared: Mapping[str, Any] | None) -> None:
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    if declared and transposed and _method(declared) == "bitsandbytes":
        raise Unsupported(
            f"bitsandbytes saved the Conv1D layers of {source} transposed. Use the unquantized "
            "checkpoint, with Config(quantize='nf4') or 'int8'."
        )


def _take_matrix(
    key: str, left: dict[str, Tensor], declared: Mapping[str, Any]
) -> tuple[str, QuantizedLoader] | None:
    """If ``key`` marks a quantized matrix, remove all its tensors from ``left``."""
    if _STATE in key:
        name = key.partition(_STATE)[0]
        state = json.loads(bytes(compute(left.pop(key)).tolist()))
        return name, _four_bit(name, state, left)
    if key.endswith(".SCB"):
        name = key.removesuffix("SCB") + "weight"
        if (layout := left.pop(f"{name}_format", None)) is not None and compute(layout).item():
            raise Unsupported(f"{name} is in a tiled layout of early bitsandbytes. {_READABLE}")
        codes = left.pop(name)
        return name, _eight_bit("int8", codes, left.pop(key), (1, codes.shape[-1]), 1 / 127)
    if key.endswith("_scale_inv"):
        name = key.removesuffix("_scale_inv")
        codes = left.pop(name)
        left.pop(name.removesuffix("weight") + "activation_scale", None)
        tile = declared.get("weight_block_size", (128, 128)) or codes.shape[-2:]
        return name, _eight_bit("fp8", codes, left.pop(key), (tile[0], tile[1]), 1)
    return None


def _four_bit(name: str, state: Mapping[str, Any], left: dict[str, Tensor]) -> QuantizedLoader:
    codec, shape, size = Codec(state["quant_type"]), tuple(state["shape"]), state["blocksize"]
    packed, absmax, levels = (left.pop(name + end) for end in ("", ".absmax", ".quant_map"))
    numel, expected = math.prod(shape), codec.levels(torch.device("cpu"))
    if size % BLOCK_NUMEL or not torch.allclose(compute(levels), expected, atol=1e-4):
        raise Unsupported(f"{name} has blocks of {size}, or levels of its own. {_READABLE}")
    if packed.nbytes != -(-numel // 2) or absmax.numel() != -(-numel // size):
        raise ValueError(f"sizes other than those of a matrix of shape {shape}")
    nested = None
    if "nested_blocksize" in state:  # The scales are quantized in their turn.
        tensors = left.pop(f"{name}.nested_absmax"), left.pop(f"{name}.nested_quant_map")
        nested = *tensors, state["nested_blocksize"], state["nested_offset"]

    def read_packed() -> Tensor:
        scales, count = compute(absmax), -(-numel // BLOCK_NUMEL)
        if nested is not None:
            outer = compute(nested[0]).repeat_interleave(nested[2])[: len(scales)]
            scales = compute(nested[1])[scales.long()] * outer + nested[3]
        codes = compute(packed).reshape(-1).view(torch.uint8)
        codes = nn.functional.pad(codes, (0, count * BLOCK_NUMEL // 2 - len(codes)))
        return codec.pack(codes, scales.repeat_interleave(size // BLOCK_NUMEL)[:count])

    def read_values() -> Tensor:
        return codec.values(read_packed(), torch.float32)[:numel].view(shape).clone()

    return QuantizedLoader(codec, shape, read_values, read_packed)


def _eight_bit(
    kind: str, codes: Tensor, scales: Tensor, tile: tuple[int, int], factor: float
) -> QuantizedLoader:
    """Each tile of a matrix, or of each in a stack, has one scale."""
    *stack, rows, columns = codes.shape
    grid = (*stack, -(-rows // tile[0]), -(-columns // tile[1]))
    wanted = torch.int8 if kind == "int8" else torch.float8_e4m3fn
    if codes.dtype != wanted or not scales.dtype.is_floating_point:
        raise Unsupported(f"The {kind} weights are {codes.dtype} times {scales.dtype}. {_READABLE}")
    if scales.numel() != math.prod(grid):
        raise ValueError(f"{scales.numel()} scales for shape {list(codes.shape)}")

    def scale_of_each(width: int) -> Tensor:
        each = (compute(scales).float() * factor).view(grid).repeat_interleave(tile[0], -2)
        return each[..., :rows, :].repeat_interleave(tile[1] // width, -1)[..., : columns // width]

    def read_packed() -> Tensor:
        return Codec(kind).pack(compute(codes), scale_of_each(BLOCK_NUMEL))

    def read_values() -> Tensor:
        return compute(codes).float().mul_(scale_of_each(1))

    in_blocks = columns % BLOCK_NUMEL == 0 == tile[1] % BLOCK_NUMEL
    shape = tuple(codes.shape)
    return QuantizedLoader(Codec(kind), shape, read_values, read_packed if in_blocks else None)
