"""Named random streams. Each has its own state of the CPU generator and of the CUDA ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from overbrim.blocks import rng_state

__all__ = ["add", "reset", "use"]


def add(name: str, seed: int) -> None:
    """Add a random stream that starts as ``torch.manual_seed(seed)`` would.

    The stream that is in use is not affected.

    Args:
        name: A non-empty string, by which ``use`` selects the stream.
        seed: A 64-bit integer. Pass ``seed + rank`` for a stream that differs between ranks.

    Raises:
        InvalidInput: The name is taken or is no such string, or the seed is no such integer.

    Example:
        >>> overbrim.rng.add("dropout", seed=1234 + rank)
    """
    rng_state.add(name, seed)


@contextmanager
def use(name: str) -> Iterator[None]:
    """Draw from the named stream inside a ``with`` block, from where it was last left.

    Blocks nest. The choice holds for the whole process, and not just for this thread.

    Args:
        name: A name that was given to ``add``.

    Returns:
        A context manager, which goes back to the previous stream when it exits.

    Raises:
        InvalidInput: On entry, if there is no such stream.

    Example:
        >>> with overbrim.rng.use("dropout"):
        ...     loss = model(**batch).loss
    """
    before = rng_state.current()
    rng_state.switch(name)
    try:
        yield
    finally:
        if before is None or before in rng_state.names():  # The block may have called reset.
            rng_state.switch(before)


def reset() -> None:
    """Forget all named streams. Torch's generators go on from where they are.

    Example:
        >>> overbrim.rng.reset()
        >>> overbrim.rng.add("dropout", seed=0)  # The name is free again.
    """
    rng_state.reset()
