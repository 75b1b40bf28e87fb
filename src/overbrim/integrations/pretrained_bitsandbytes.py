"""Honour a ``BitsAndBytesConfig`` for a dense checkpoint, without bitsandbytes.

The layers keep their classes. Each weight that the stock loader would convert becomes a lazy tensor
of its rounded values, whose blocks ``prepare`` finds as it finds a quantized checkpoint's.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.chunks.quantized import PartStream, QuantizedLoader, Rounding
from overbrim.errors import InvalidInput
from overbrim.integrations.pretrained_declared import fields_of, method_of
from overbrim.kernels import bitsandbytes
from overbrim.kernels.quantized import Codec
from overbrim.memory.arrays import BLOCK_NUMEL, blocks

_COMPUTE_DTYPE = "_overbrim_compute_dtype"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class BitsAndBytes:
    """The settings of a ``BitsAndBytesConfig`` that decide values or speed."""

    codec: Codec
    nested: bool  # the scales are rounded too
    compute_dtype: torch.dtype | None  # None for 8 bits, which have no such setting
    skipped: list[str] | None  # None leaves the choice to the library
    offloaded: list[str]  # modules that a device map keeps off the GPU, and so dense


def read_request(option: Any, device_map: Any = None) -> BitsAndBytes | None:
    """Return the settings of a ``quantization_config``, or None unless it is for bitsandbytes."""
    fields = {name.removeprefix("_"): value for name, value in fields_of(option).items()}
    if method_of(fields) != "bitsandbytes":
        return None
    skipped, kind = fields.get("llm_int8_skip_modules"), fields.get("bnb_4bit_quant_type", "fp4")
    if not isinstance(skipped, list | None):
        raise InvalidInput(f"llm_int8_skip_modules is {skipped!r}. Give a list of module names.")
    offloads = fields.get("llm_int8_enable_fp32_cpu_offload") and isinstance(device_map, dict)
    places = device_map.items() if offloads else ()
    offloaded = [name for name, place in places if name and place in ("cpu", "disk")]
    if fields.get("load_in_8bit"):
        if fields.get("load_in_4bit"):
            raise InvalidInput("load_in_4bit and load_in_8bit are both set. Choose one.")
        return BitsAndBytes(Codec("int8"), False, None, skipped, offloaded)
    if kind not in ("nf4", "fp4"):
        raise InvalidInput(f"bnb_4bit_quant_type is {kind!r}. Choose 'nf4' or 'fp4'.")
    given = fields.get("bnb_4bit_compute_dtype") or torch.float32
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InvalidInput(
            f"bnb_4bit_compute_dtype is {given!r}. Choose bfloat16, float16 or float32."
        )
    nested = bool(fields.get("bnb_4bit_use_double_quant"))
    return BitsAndBytes(Codec(kind), nested, dtype, skipped, offloaded)


def compute_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the half-precision dtype in which the model's 4-bit layers were asked to compute.

    The parameters' dtypes do not tell, since peft's ``prepare_model_for_kbit_training`` widens all.
    """
    found = (vars(module).get(_COMPUTE_DTYPE) for module in model.modules())
    return next((dtype for dtype in found if dtype in (torch.bfloat16, torch.float16)), None)


def round_transformers(model: Any, request: BitsAndBytes, new_keys: Collection[str]) -> None:
    """Round the layers that Transformers would convert. ``new_keys`` were not in the files."""
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    # The stock loader skips the last parameter's module, which it finds before it ties any.
    untied = functools.partial(model.named_parameters, remove_duplicate=False)
    with patch.object(model, "named_parameters", untied):
        in_fp32 = model._keep_in_fp32_modules
        skipped = HfQuantizer.get_modules_to_not_convert(model, request.skipped, in_fp32)

    def converts(name: str, module: nn.Module) -> bool:
        is_linear = type(module) is nn.Linear or isinstance(module, Conv1D)
        wanted = should_convert_module(name, skipped + request.offloaded)
        return is_linear and wanted and f"{name}.weight" not in new_keys

    _round_layers(model, request, converts)
    # Frameworks test this, so as not to merge adapters into the base or train it. With
    # bitsandbytes' own marks, they would look for its layers, and leave the model unplaced.
    model.quantization_method = "overbrim"


def round_diffusers(model: Any, request: BitsAndBytes) -> None:
    """Round the layers that diffusers would convert."""
    skipped = [*(request.skipped or ()), *request.offloaded, *(model._keep_in_fp32_modules or ())]

    def converts(name: str, module: nn.Module) -> bool:
        named = (key in (name, name.rpartition(".")[2]) or f"{key}." in name for key in skipped)
        return isinstance(module, nn.Linear) and not any(named)

    _round_layers(model, request, converts)


def _round_layers(
    model: nn.Module, request: BitsAndBytes, converts: Callable[[str, nn.Module], bool]
) -> None:
    """A tied weight stays dense, since the embedding that shares it does."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for name, module in model.named_modules():
        weight: Any = getattr(module, "weight", None)
        if converts(name, module) and owners[id(weight)] == 1:
            loader = _loader(weight.detach(), request, transposed=not isinstance(module, nn.Linear))
            values = lazy.deferred(loader, loader.shape, loader.dtype).to(weight.device)
            module.weight = nn.Parameter(values, requires_grad=False)
            vars(module)[_COMPUTE_DTYPE] = request.compute_dtype


def _loader(weight: Tensor, request: BitsAndBytes, *, transposed: bool) -> QuantizedLoader:
    """Return the loader of a weight's rounded values. A ``transposed`` one is (in, out)."""
    codec, matrix = request.codec, weight.T if transposed else weight
    pack = functools.partial(_pack, request, tuple(matrix.shape))

    def read_values() -> Tensor:
        dense = lazy.compute(matrix).cpu()
        if codec.bits == 8:
            values = torch.mul(*bitsandbytes.int8_rows(dense)).to(dense.dtype)
        else:
            packed = torch.cat(list(pack(iter([dense.reshape(-1)]), _CPU)))
            values = codec.values(packed, dense.dtype)[: dense.numel()].view(dense.shape)
        return (values.T if transposed else values).contiguous()

    # A stored block is a run of the parameter, and has one scale.
    fits = not transposed and (codec.bits == 4 or matrix.shape[1] % codec.block_numel == 0)
    rounding = Rounding(weight, pack) if fits else None
    shape = tuple(weight.shape)
    return QuantizedLoader(codec, shape, read_values, None, dtype=weight.dtype, rounding=rounding)


def _pack(
    request: BitsAndBytes, shape: tuple[int, ...], values: Iterator[Tensor], where: torch.device
) -> Iterator[Tensor]:
    """Yield the blocks of a matrix whose flat ``values`` come in parts, rounded on ``where``."""
    codec, stream = request.codec, PartStream(values)
    run = shape[1] if codec.bits == 8 else codec.block_numel  # weights that share a scale
    cuts = blocks(slice(0, math.prod(shape)), -(-BLOCK_NUMEL // run) * run)
    parts = (stream.joined(cut.stop - cut.start, where) for cut in cuts)
    if codec.bits == 8:
        rows = (bitsandbytes.int8_rows(part.view(-1, run)) for part in parts)
        repeats = run // codec.block_numel
        return (codec.pack(codes, scales.expand(-1, repeats)) for codes, scales in rows)
    packed = map(codec.quantize, parts)
    return bitsandbytes.with_nested_scales(codec, packed) if request.nested else packed
