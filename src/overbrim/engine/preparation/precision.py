"""Choose each parameter's working dtype: the one that forward and backward see."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from inspect import getattr_static

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from overbrim.engine.preparation.exactness import SMALL_NUMEL
from overbrim.engine.preparation.prequantized import find_prequantized
from overbrim.errors import Unsupported
from overbrim.planner.profile.widths import adapter_modules
from overbrim.platform.torch_private import internals

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PRECISION_NAMES = {dtype: name for name, dtype in _PRECISIONS.items()}
STOCK = "torch.nn."
# Libraries whose models are written to run in half precision, and under autocast.
LIBRARIES = ("transformers.", "diffusers.", "peft.")
_MATMUL_LAYERS = (nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_MATMUL_LAYERS += (internals.Convolution,)  # type: ignore[assignment]
_MATMUL_NAMES = re.compile("^Conv1D$|Experts$")


def choose_precision(name: str, where: torch.device) -> torch.dtype:
    """Return the dtype for ``Config.precision``: by default bf16 if the GPU has it, else fp32."""
    has_bf16 = where.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bf16" and where.type == "cuda" and not has_bf16:
        raise Unsupported("This GPU has no bf16. Choose precision='fp16' or 'fp32'.")
    return _PRECISIONS.get(name, torch.bfloat16 if has_bf16 else torch.float32)


def working_dtypes(model: nn.Module, precision: torch.dtype) -> dict[int, torch.dtype]:
    """Return the working dtype that each parameter would have if it trained, by its id.

    That is ``precision``, except for fp64 and other dtypes, weights that the model keeps in fp32,
    and norms with running statistics.
    """
    dtypes = {
        id(param): precision if param.dtype in _PRECISIONS.values() else param.dtype
        for param in model.parameters()
    }
    if precision != torch.float32:
        kept = (*declared_fp32(model, precision), *_left_in_fp32(model))
        dtypes |= {id(param): torch.float32 for param in kept if dtypes[id(param)] == precision}
    for module in model.modules():
        # These norms take half-precision inputs, but need weights in their statistics' dtype.
        if isinstance(module, internals.RunningNorm):
            dtypes |= {id(param): param.dtype for param in module.parameters()}
    return dtypes


def declared_fp32(model: nn.Module, precision: torch.dtype) -> Iterator[nn.Parameter]:
    """Yield the parameters that Transformers or diffusers keep in fp32 at this precision."""
    adapters = adapter_ids(model)
    for module in model.modules():
        # Look up statically: a wrapper forwards its model's patterns, which may match its prefix.
        patterns = list(getattr_static(module, "_keep_in_fp32_modules_strict", None) or ())
        if precision == torch.float16 or not hasattr(module, "_keep_in_fp32_modules_strict"):
            patterns += getattr_static(module, "_keep_in_fp32_modules", None) or ()
        if patterns:
            declared = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
            for name, param in module.named_parameters():
                if declared.search(name.replace(".base_layer", "")) and id(param) not in adapters:
                    yield param


def frozen_in_fp32(model: nn.Module, inexact: Container[str]) -> Iterator[nn.Parameter]:
    """Yield the frozen fp32 parameters that should keep working in fp32, such as frequencies.

    Matmul weights and adapters never do, since autocast would round them. The others do if rounding
    would change them, as ``inexact`` tells. Small exact ones do too, unless their module is known
    to work in half precision. After an inexact fp32 embedding, no module is known to.
    """
    rounded, known = adapter_ids(model), set[int]()
    for module in model.modules():
        own = set(map(id, direct_parameters(module)))
        if is_matmul_layer(module):
            rounded |= own
        elif home_of(module).startswith((STOCK, *LIBRARIES)) and not _is_holder(module):
            known |= own
    frozen = {
        name: param
        for name, param in model.named_parameters()
        if param.dtype == torch.float32 and not param.requires_grad and id(param) not in rounded
    }
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    embeddings = {id(param) for table in tables for param in direct_parameters(table)}
    if any(name in inexact and id(param) in embeddings for name, param in frozen.items()):
        known.clear()
    for name, param in frozen.items():
        if name in inexact or not (id(param) in known or param.numel() > SMALL_NUMEL):
            yield param


def spectrally_normed(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the weights under spectral norm, whose power iteration needs its buffers' dtype."""
    for module in model.modules():
        if isinstance(module, ParametrizationList) and hasattr(module[0], "n_power_iterations"):
            yield from module.parameters(recurse=False)
        elif "weight_u" in dict(module.named_buffers(recurse=False)):
            yield from (p for n, p in module.named_parameters(recurse=False) if n == "weight_orig")


def is_matmul_layer(module: nn.Module) -> bool:
    """Return whether autocast would round all of this module's own parameters."""
    return isinstance(module, _MATMUL_LAYERS) or bool(_MATMUL_NAMES.search(type(module).__name__))


def home_of(module: nn.Module) -> str:
    """Return the name of the Python module that defines this module's ``forward``."""
    return type(module).forward.__module__ or ""


def _is_holder(module: nn.Module) -> bool:
    """Return whether a module only holds parameters for its parent's code."""
    return isinstance(module, nn.ParameterList | nn.ParameterDict | ParametrizationList)


def direct_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return a module's own parameters, with those in its parameter lists and parametrizations."""
    found = list(module.parameters(recurse=False))
    for name, child in module.named_children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict) or name == "parametrizations":
            found += child.parameters()
    return found


def _left_in_fp32(model: nn.Module) -> list[nn.Parameter]:
    """Return the fp32 parameters of a mostly half-precision model, where fp32 is deliberate."""
    adapters = adapter_ids(model)
    params = [p for p in model.parameters() if p.dtype in _PRECISIONS.values()]
    wide = [p for p in params if p.dtype == torch.float32 and id(p) not in adapters]
    if any(map(find_prequantized, wide)):  # peft's k-bit preparation widens all that it can.
        return []
    half_numel = sum(p.numel() for p in params if p.dtype != torch.float32)
    return wide if half_numel > sum(p.numel() for p in wide) else []


def adapter_ids(model: nn.Module) -> set[int]:
    """Return the ids of the parameters of peft's adapters.

    peft keeps them in fp32 so that small updates survive. Here masters do that, so their dtype is
    no request for fp32.
    """
    return {id(p) for each in adapter_modules(model.modules()) for p in each.parameters(False)}
