"""Install compiled and tiled blocks, fp8 products and the fused loss in a prepared model."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from overbrim.blocks import fp8, tiling
from overbrim.blocks.compiling import CompiledBlocks
from overbrim.blocks.forward_wrapper import ForwardWrapper, call_through
from overbrim.blocks.search import find_blocks
from overbrim.config import Config
from overbrim.engine.engine import Engine
from overbrim.engine.weights.input_casts import CastInputs
from overbrim.engine.weights.saved_weights import saving_weights
from overbrim.errors import InvalidInput
from overbrim.ops import fused_loss
from overbrim.ops.sliced_loss import SlicedLoss
from overbrim.planner import block_plan
from overbrim.platform import signals
from overbrim.platform.torch_private import internals


def check_fusion(model: nn.Module, config: Config, where: torch.device, dtype: torch.dtype) -> None:
    blocks = find_blocks(model)
    if config.compile is True and not blocks:
        raise InvalidInput(
            "compile=True applies to a model's repeated blocks, and this one has none. Leave it at "
            "'auto', and call torch.compile where you want it."
        )
    if not config.fp8:
        return
    fp8.check_device(where)
    if dtype.itemsize != 2 or not any(fp8.is_large(m) for block in blocks for m in block.modules()):
        raise InvalidInput(
            "fp8=True applies to nn.Linear layers in repeated blocks, in bf16 or fp16, with both "
            "sides at least 1,024 and a multiple of 16. This model has none, so leave fp8 at False."
        )


def is_selective(config: Config, *, overflows: bool) -> bool:
    """``overflows``: memory that activations give up would keep more state on the device."""
    # Otherwise fp8 would keep a rounded copy of every weight until backward.
    return config.fp8 or (overflows and config.activations != "keep")


def may_tile(config: Config, *, on_gpu: bool) -> bool:
    """fp8 scales a tensor as a whole, so its products are not token-wise."""
    asked = config.activations in ("recompute", "offload")
    return not config.fp8 and (asked or (on_gpu and config.activations == "auto"))


def fuse_blocks(model: nn.Module, engine: Engine, config: Config, *, overflows: bool) -> None:
    setting = config.compile if engine.where.type == "cuda" else config.compile is True
    tiles = may_tile(config, on_gpu=engine.replanner is not None)
    if not (config.fp8 or setting or tiles):
        return
    reference: Any = weakref.ref(engine)

    def hold(block: nn.Module, inputs: tuple[Any, ...], compiled: bool = True) -> Any:
        return _holding(reference(), block, inputs, compiled, config.fp8)

    def limit_bytes() -> float:
        if not tiles:
            return math.inf
        replanner = reference().replanner
        return block_plan.CPU_BYTES if replanner is None else replanner.untiled_limit_bytes

    selective = is_selective(config, overflows=overflows)
    compiled = CompiledBlocks(setting, hold, CastInputs, selective=selective, in_fp8=config.fp8)
    tiled = tiling.Tiling(limit_bytes, partial(hold, compiled=False), CastInputs)
    for block in find_blocks(model):
        tiled.wrap(block, compiled if setting or config.fp8 else call_through)


@contextmanager
def _holding(
    engine: Any, block: nn.Module, inputs: tuple[Any, ...], compiled: bool, fp8: bool
) -> Iterator[None]:
    """Compiled code runs no hook and cannot fetch, so it gets all its weights at once."""
    fetcher, params = engine.param_fetcher, list(block.parameters())
    slots = list(filter(None, map(engine.slot_of, params)))
    with ExitStack() as held:
        with signals.deferred, internals.no_subclasses():
            fetcher.forget_pointers()
            held.enter_context(fetcher.call_stack.during())
            fetcher.pin_plain(slots, held, may_edit_unseen=False)
        with saving_weights(fetcher.has_streamed_chunks):
            yield
        if engine.replanner is not None:
            engine.replanner.count_work(block, inputs, whole=True, compiled=compiled, fp8=fp8)


def fuse_losses(model: nn.Module) -> None:
    """Fuse the output layer into each loss that ``slice_losses`` has installed."""
    for module in model.modules():
        if isinstance(loss := vars(module).get("_loss_function"), SlicedLoss):
            find_layer: Callable[[], Any] = module.get_output_embeddings  # type: ignore[assignment]
            if type(layer := find_layer()) is nn.Linear:
                ForwardWrapper(layer, "forward", fused_loss.OutputLayer(module), breaks_graph=False)
                loss.fused = _fused_if_possible


def _fused_if_possible(*args: Any, **kwargs: Any) -> Any:
    possible = fused_loss.can_fuse(args[0] if args else kwargs.get("logits"))
    return fused_loss.causal_loss(*args, **kwargs) if possible else None
