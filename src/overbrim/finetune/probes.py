"""Probes which tokens a model lets see which: later ones, or those of another record."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.errors import Unsupported
from overbrim.ops.attention.packing import mixes_tokens_outside_attention, restart_recurrent_layers
from overbrim.ops.linear_attention.layers import has_only_fused_convolutions, is_fused

_FIRST, _SECOND = 5, 6  # The lengths of the probe's two records.


def keeps_records_apart(model: Any, device: torch.device, largest_token: int, seq_len: int) -> bool:
    """Return whether a record that follows another is computed as it would be alone.

    The structure rules out what a short probe could miss: a convolution whose weights are still
    zero, or attention that selects or compresses keys only in long rows. The probe is exact.
    From now on, the model's linear-attention layers restart at each record if they can.
    """
    base = _unwrapped(model)
    takes_positions = "position_ids" in inspect.signature(base.forward).parameters
    if not (takes_positions and _builds_stock_mask(base) and _can_part_records(base, seq_len)):
        return False
    restart_recurrent_layers(base.config)
    ids = _probe_ids(largest_token, device)
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])[None].to(device)
    try:
        with _embedding_lookups(base) as packed:
            reached = _reached(model, slice(_FIRST, None), input_ids=ids, position_ids=positions)
    except Unsupported:  # A layer could not restart.
        return False
    if reached != [False] * _FIRST + [True] * _SECOND:
        return False
    # No gradient flows through a table of positions, or of hashes of the tokens before.
    with _embedding_lookups(base) as alone, torch.no_grad(), _eager():
        model(input_ids=ids[:, _FIRST:], use_cache=False)
    return len(packed) == len(alone) and all(map(_ends_with, packed, alone))


def looks_ahead(model: Any, device: torch.device, largest_token: int) -> bool:
    """Return whether attention sees later tokens. The model would learn to copy its labels."""
    base = _unwrapped(model)
    # The scans of other layers may cancel a gradient only up to rounding.
    if any(map(is_fused, base.modules())) or not _can_part_records(base, 1):
        return False
    if base.config.model_type == "reformer":  # It has no backward in eval mode.
        return False
    reached = _reached(model, slice(_FIRST), input_ids=_probe_ids(largest_token, device))
    return any(reached[_FIRST:])


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _probe_ids(largest_token: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(largest_token + 1, (1, _FIRST + _SECOND), generator=generator).to(device)


def _eager() -> Any:
    return torch.compiler.set_stance("force_eager")


def _reached(model: Any, part: slice, **inputs: Tensor) -> list[bool]:
    """Return, for each token, whether that part of the logits has a gradient to it.

    The list is empty if the probe cannot tell.
    """
    with _eager():
        with _embedded_tokens(_unwrapped(model)) as embedded:
            logits = model(**inputs, use_cache=False).logits
        if not embedded or embedded[0].shape[:2] != inputs["input_ids"].shape:
            return []
        # Squared, since a model that centres its logits would give their sum no gradient.
        (gradient,) = torch.autograd.grad(logits[:, part].float().square().mean(), embedded[0])
    return gradient[0].flatten(1).any(1).tolist() if gradient.isfinite().all() else []


def _builds_stock_mask(model: nn.Module) -> bool:
    """It is Transformers' mask that parts records."""
    files = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    return any(hasattr(sys.modules.get(name), "create_causal_mask") for name in files)


def _can_part_records(model: Any, seq_len: int) -> bool:
    """Return whether only plain attention and our scans mix tokens, in rows of this length."""
    inside = model.get_decoder() if model.config.get_text_config() is not model.config else model
    mixes = mixes_tokens_outside_attention(model.config, seq_len)
    return has_only_fused_convolutions(inside) and not mixes


def _ends_with(packed: Tensor, alone: Tensor) -> bool:
    return torch.equal(packed.flatten()[-alone.numel() :], alone.flatten())


@contextmanager
def _embedded_tokens(model: Any) -> Iterator[list[Tensor]]:
    """Collect the input embedding's results, as leaves that take a gradient."""
    leaves: list[Tensor] = []

    def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()  # The model may scale it in place.

    with model.get_input_embeddings().register_forward_hook(replace):
        yield leaves


@contextmanager
def _embedding_lookups(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collect what every embedding table returns."""
    found: list[Tensor] = []

    def collect(_: nn.Module, __: Any, output: Tensor) -> None:
        found.append(output.detach().clone())

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(collect))
        yield found
