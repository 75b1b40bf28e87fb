"""Mark the calls of a prepared model's linear-attention layers, and tell them where to restart."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.errors import Unsupported
from overbrim.hooks.forward_wrapper import has_own_forward
from overbrim.ops.attention.observers import is_stock
from overbrim.ops.attention.packing import Restarts
from overbrim.platform.ownership import internal, is_internal
from overbrim.platform.torch_private import compiler

# The attribute that marks a layer. Copies of a prepared model lose it.
_FUSED = "_overbrim_fused"
CALL = "overbrim_layer_call"
DELTA_RULE, STATE_SPACE_SCAN = "torch_chunk_gated_delta_rule", "mamba2_chunk_scan"
# The names by which a layer's forward reaches one of those two.
_SCANS = {DELTA_RULE, STATE_SPACE_SCAN, "mamba2_scan_forward"}


class LayerCall:
    """One call of a layer. See Note [The call carries the choice] in ``stock``."""

    def __init__(self, positions: Tensor | None, on_gpu: bool) -> None:
        self.positions, self.on_gpu = positions, on_gpu
        self.restarted = 0  # how many of the convolution and the scan were ours


def _with_layer_call(stock: Callable[..., Any]) -> Callable[..., Any]:
    @internal
    @functools.wraps(stock)
    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if not (isinstance(mask, Restarts) or getattr(layer, _FUSED, False)):
            return stock(layer, *args, **kwargs)
        call = LayerCall(None, (args[0] if args else kwargs["hidden_states"]).is_cuda)
        if isinstance(mask, Restarts):
            call.positions, kwargs["attention_mask"] = mask.positions, mask.padding
        # Our operators have no rules for vmap or for forward-mode derivatives.
        if torch.compiler.is_compiling() or not compiler.is_transformed():
            kwargs[CALL] = call
        result = stock(layer, *args, **kwargs)
        if call.positions is not None and call.restarted != 2:
            raise Unsupported(
                "position_ids start again within a row, but a linear-attention layer had to run "
                "its own code, which would carry one sequence into the next. That happens under "
                "torch.func, with a cache that is in use, and with an activation other than SiLU. "
                "Give each sequence a row of its own."
            )
        return result

    return forward


def fuse(layer: nn.Module) -> None:
    """Mark the layer, and wrap its class's ``forward``, which passes other layers through.

    A wrapper on the layer itself would not last: with Hugging Face's ``kernels`` installed,
    ``train()`` and ``eval()`` reset that attribute.
    """
    kind: Any = type(layer)
    if not is_internal(kind.forward):
        kind.forward = _with_layer_call(kind.forward)
    vars(layer)[_FUSED] = True


def has_known_scan(module: nn.Module) -> bool:
    """Is this a layer of Transformers' that runs the gated delta rule or Mamba 2?"""
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    return home.startswith("transformers.") and bool(_SCANS & set(forward.__code__.co_names))


def has_stock_forward(layer: nn.Module) -> bool:
    forward = type(layer).forward
    return has_own_forward(layer) and (is_internal(forward) or is_stock(forward))


def is_fused(module: nn.Module) -> bool:
    return _FUSED in vars(module) and has_stock_forward(module)


def has_only_fused_convolutions(module: nn.Module) -> bool:
    """Does each convolution in the module belong to a fused layer? Any other would not restart."""
    if is_fused(module):
        return True
    children = module.children()
    return not isinstance(module, nn.Conv1d) and all(map(has_only_fused_convolutions, children))
