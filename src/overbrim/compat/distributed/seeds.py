"""Seed modes, as named generator states of ``overbrim.rng``."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from overbrim.blocks import rng_state
from overbrim.compat.options import later_keywords
from overbrim.errors import InvalidInput


class ParallelMode(enum.Enum):
    """The seed modes. Each has a generator state of its own."""

    GLOBAL = "global"
    DATA = "data"
    MODEL = "model"
    PIPELINE = "pipe"
    TENSOR = "tensor"
    SEQUENCE = "sequence"


_RNG_NAMES = {mode: f"colossalai.{mode.name}" for mode in ParallelMode}


def _rng_name(mode: ParallelMode, *, must_exist: bool = True) -> str:
    if not isinstance(mode, ParallelMode):
        raise InvalidInput(f"A seed mode is a ParallelMode, not {mode!r}.")
    if must_exist and _RNG_NAMES[mode] not in rng_state.names():
        raise InvalidInput(f"{mode} has no seed. Call add_seed({mode}, seed) first.")
    return _RNG_NAMES[mode]


def _switch(name: str | None) -> None:
    """With a GPU, modes are the GPU's alone: data drawn on the CPU does not depend on them."""
    on_cpu = torch.get_rng_state()
    rng_state.switch(name)
    if torch.cuda.is_available():
        torch.set_rng_state(on_cpu)


@later_keywords(parallel_mode="mode")
def add_seed(mode: ParallelMode, seed: int, overwrite: bool = False) -> None:
    """Seed ``mode``. If it has a seed, this raises ``InvalidInput`` unless ``overwrite``.

    The live generator is left as it is.

        add_seed(ParallelMode.TENSOR, 1024 + rank)
    """
    name = _rng_name(mode, must_exist=False)
    if name in rng_state.names() and not overwrite:
        raise InvalidInput(f"{mode} has a seed already. Pass overwrite=True, or reset_seeds().")
    # The current mode is the live generator, which adding leaves alone.
    if name != rng_state.current():
        rng_state.add(name, seed, overwrite=True)


@later_keywords(parallel_mode="mode")
def set_mode(mode: ParallelMode) -> None:
    """Store the live generator state under the current mode, and load that of ``mode``.

    A mode without a seed raises ``InvalidInput``.
    """
    _switch(_rng_name(mode))


@contextmanager
@later_keywords(parallel_mode="mode")
def seed(mode: ParallelMode) -> Iterator[None]:
    """``set_mode(mode)`` for a block.

    The earlier mode returns after it. A mode without a seed raises ``InvalidInput``.

        with seed(ParallelMode.TENSOR):
            hidden = dropout(hidden)
    """
    before = rng_state.current()
    set_mode(mode)
    try:
        yield
    finally:
        if before is None or before in rng_state.names():  # The block may have reset them.
            _switch(before)


@later_keywords(parallel_mode="mode")
def with_seed(func: Callable[..., Any], mode: ParallelMode) -> Callable[..., Any]:
    """Return a function that runs ``func`` inside ``seed(mode)``.

    Example::

        dropout = with_seed(nn.functional.dropout, ParallelMode.TENSOR)
    """
    return seed(mode)(func)


def reset_seeds() -> None:
    """Forget all modes, and which one is current."""
    rng_state.reset()


def get_current_mode() -> ParallelMode | None:
    """Return the current mode, or None if none was set."""
    return next((mode for mode, name in _RNG_NAMES.items() if name == rng_state.current()), None)


def get_states(copy: bool = False) -> dict[ParallelMode, Tensor]:
    """Return each mode's generator state. They are copies, whatever ``copy`` says."""
    states, kind = rng_state.snapshot(), "cuda" if torch.cuda.is_available() else "cpu"
    keys = {mode: f"{kind}/{name}" for mode, name in _RNG_NAMES.items()}
    return {mode: states[key] for mode, key in keys.items() if key in states}
