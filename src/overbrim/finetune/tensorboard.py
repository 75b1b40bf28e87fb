"""Figures for TensorBoard."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

Log = Callable[[int, Mapping[str, float]], None]


@contextmanager
def open_tensorboard(folder: Path | None, first_step: int) -> Iterator[Log]:
    """Yield a function to call with a step and its figures. With no folder, it keeps nothing."""
    if folder is None:
        yield lambda step, figures: None
        return
    from torch.utils.tensorboard import SummaryWriter

    # A run that was killed has logged steps beyond its checkpoint, which are now made again.
    with SummaryWriter(str(folder), purge_step=first_step + 1 if first_step else None) as writer:

        def log(step: int, figures: Mapping[str, float]) -> None:
            for name, value in figures.items():
                writer.add_scalar(name, value, step)

        yield log
