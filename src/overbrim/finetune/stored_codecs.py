"""Give a meta model the codecs of its checkpoint, so that a plan counts the stored bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from torch import nn

from overbrim import lazy
from overbrim.chunks.quantized import QuantizedLoader
from overbrim.engine import find_prequantized, quantizable_ids, transposed_ids
from overbrim.integrations.pretrained_declared import Quantization
from overbrim.kernels.quantized import Codec


def as_loaded(model: nn.Module, stored: nn.Module) -> dict[nn.Parameter, Codec]:
    """Return the codecs that the lazy ``stored`` keeps, for the same parameters of ``model``."""
    found = {name: find_prequantized(param) for name, param in stored.named_parameters()}
    return {
        param: each.codec
        for name, param in model.named_parameters()
        if (each := found.get(name)) and each.read
    }


def as_declared(model: nn.Module, declared: Quantization) -> dict[nn.Parameter, Codec]:
    """Return the codecs that the config alone implies for the matrices of the blocks."""
    codecs, matrices, transposed = {}, quantizable_ids(model), transposed_ids(model)
    for name, param in model.named_parameters():
        module, _, leaf = name.rpartition(".")
        if param.dim() == 3:  # Configs name experts as files do: one by one, and not fused.
            module = f"{module}.0.{leaf.removeprefix('gate_')}"
        if id(param) in matrices and (codec := declared.expected_codec(module)):
            banded = Codec.for_transposed(codec.kind, *param.shape[-2:])
            codecs[param] = banded if id(param) in transposed else codec
    return codecs


def mark_quantized(model: nn.Module, codecs: Mapping[nn.Parameter, Codec]) -> None:
    """Replace these frozen parameters with lazy ones that seem to come from a quantized file."""
    marked = {}
    for param, codec in codecs.items():
        loader = QuantizedLoader(codec, tuple(param.shape), _unread, _unread)
        marked[param] = nn.Parameter(lazy.deferred(loader, param.shape, param.dtype), False)
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            if param in marked:
                setattr(module, name, marked[param])


def _unread() -> NoReturn:
    raise AssertionError("a plan reads no weights")
