"""Named random streams. Each has its own state of the CPU generator and of the CUDA ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from overbrim.activations import rng_state

__all__ = ["add", "reset", "use"]


def add(name: str, seed: int) -> None:
    """Add a stream that starts as ``torch.manual_seed(seed)`` would, and draw nothing.

    Pass ``seed + rank`` for a stream that differs between ranks.
    """
    rng_state.add(name, seed)


@contextmanager
def use(name: str) -> Iterator[None]:
    """Draw from the named stream inside the block. It goes on from where it was last left."""
    before = rng_state.current()
    rng_state.switch(name)
    try:
        yield
    finally:
        if before is None or before in rng_state.names():  # The block may have called reset.
            rng_state.switch(before)


def reset() -> None:
    """Forget all streams. Torch's generators go on from where they are."""
    rng_state.reset()
