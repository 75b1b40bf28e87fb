"""Transformers' layers. If the user turned their checkpointing on, only their inputs are moved."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks import offloaded_tensors
from overbrim.blocks.recompute.first_pass import FirstPass, is_checkpointed
from overbrim.blocks.recompute.saved_tensors import fetch_from_host
from overbrim.blocks.recompute.side_effects import VersionSnapshot
from overbrim.hooks.forward_wrapper import Handler
from overbrim.ops.attention import sinks

CHECKPOINT = "_gradient_checkpointing_func"


def checkpoints_itself(module: nn.Module) -> bool:
    """Is this a Transformers layer that is training with gradient checkpointing on?"""
    # A compiled module hands these attributes on to the layer within.
    enabled = module.training and getattr(module, "gradient_checkpointing", False)
    return bool(enabled) and hasattr(module, CHECKPOINT)


def has_fused_attention(block: nn.Module) -> bool:
    """Is this a layer of Transformers or diffusers whose attention is SDPA, or a kernel of ours?"""
    configs = (getattr(module, "config", None) for module in block.modules())
    names = (str(getattr(config, "_attn_implementation", None)) for config in configs)
    by_name = any(name.startswith(("sdpa", "varlen")) for name in names)
    return by_name or any(sinks.is_fused(m) or _has_fused_processor(m) for m in block.modules())


def _has_fused_processor(module: nn.Module) -> bool:
    """diffusers' SDPA processors have a name that ends in ``2_0``, or else a choice of back end."""
    processor = getattr(module, "processor", None)
    return type(processor).__name__.endswith("2_0") or hasattr(processor, "_attention_backend")


def checkpoints_in_forward(layer: nn.Module) -> bool:
    """Is ``forward`` Transformers' wrapper that checkpoints the whole layer?

    Older layers do so in ``__call__``. Other code, such as diffusers', checkpoints only parts.
    """
    names = getattr(type(layer).forward, "__globals__", {})
    is_wrapper = names.get("__name__") == "transformers.modeling_layers"
    return is_wrapper and torch.is_grad_enabled() and checkpoints_itself(layer)


def run_inside_checkpoint(
    handler: Handler, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call ``forward``, with ``handler`` moved inside its checkpoint so that both passes run it."""
    checkpoint = getattr(layer, CHECKPOINT)

    def checkpointed(bare: functools.partial[Any], *args: Any) -> Any:
        def run(*args: Any) -> Any:
            with _with_attribute(layer, "gradient_checkpointing", False):
                return handler(layer, MethodType(type(layer).forward, layer), args, bare.keywords)

        return checkpoint(run, *args)

    with _with_attribute(layer, CHECKPOINT, checkpointed):
        return forward(*args, **kwargs)


@contextmanager
def _with_attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    vars(module)[name] = value
    try:
        yield
    finally:
        vars(module)[name] = before


def offload_checkpoint(
    layer: nn.Module, checkpoint: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a layer's checkpoint, and move its hidden input to the host until backward.

    Saved-tensor hooks around a checkpoint, reentrant or not, see just its inputs.
    """
    hidden = next((each for each in args if isinstance(each, Tensor)), None)
    idle = not torch.is_grad_enabled() or is_checkpointed()
    if idle or hidden is None or not offloaded_tensors.can_offload(hidden):
        return checkpoint(*args, **kwargs)
    first, versions = FirstPass(), VersionSnapshot([hidden])
    offloaded = offloaded_tensors.MultiDeviceOffload([hidden])
    try:
        result = first.run(checkpoint, args, kwargs)
    finally:
        offloaded.release_originals()
    if versions.edited() is None:
        fetch_from_host([t for t in first.saved() if _is_same(t.tensor, hidden)][:1], offloaded)
    return result


def _is_same(saved: Tensor | None, hidden: Tensor) -> bool:
    return type(saved) is Tensor and saved.device == hidden.device and saved.is_set_to(hidden)
