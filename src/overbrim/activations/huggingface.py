"""Layers that Transformers checkpoints. The checkpoint stays the user's; only its inputs move."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.activations import offloaded_tensors
from overbrim.activations.recompute.first_pass import FirstPass, is_checkpointed
from overbrim.activations.recompute.saved_tensors import fetch_from_host
from overbrim.activations.recompute.side_effects import VersionSnapshot

CHECKPOINT = "_gradient_checkpointing_func"


def checkpoints_itself(module: nn.Module) -> bool:
    # A compiled module hands these attributes on to the layer within.
    enabled = module.training and getattr(module, "gradient_checkpointing", False)
    return bool(enabled) and hasattr(module, CHECKPOINT)


def offload_checkpoint(
    layer: nn.Module, checkpoint: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Saved-tensor hooks around a checkpoint of either kind see just its inputs."""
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
