"""Shows a run's progress: a bar on a terminal, a line now and then in a log, or TensorBoard."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch import nn

import overbrim
from overbrim.config import format_size
from overbrim.engine import choose_precision
from overbrim.planner.profile.flops import flops_per_token
from overbrim.platform import gpu_rates

_LOG_SECONDS = 10
# A CPU reaches its speed on small matrices, and takes long over large ones.
_MATRIX_SIZES = {"cpu": 256, "cuda": 2048}
Log = Callable[[int, Mapping[str, float]], None]


class Utilization:
    """The share of the devices' matmul speed that training reaches (MFU).

    Make it before ``prepare``, which fills the device.
    """

    def __init__(self, model: Any, precision: str, device: torch.device, ranks: int) -> None:
        text_parts = model.get_decoder(), model.get_output_embeddings()
        self.flops_per_token = flops_per_token(part for part in text_parts if part is not None)
        self._peak_speed = ranks * _matmul_speed(device, choose_precision(precision, device))
        self._device_name = "GPU" if device.type == "cuda" else "CPU"

    def describe(self, tokens_per_second: float) -> str:
        share = tokens_per_second * self.flops_per_token / self._peak_speed
        return f"{share:.0%} of the {self._device_name}'s speed"


@functools.cache
def _matmul_speed(device: torch.device, dtype: torch.dtype) -> float:
    tries = range(3 if device.type == "cpu" else 1)  # Other processes interrupt a CPU.
    size = _MATRIX_SIZES[device.type]
    return max(gpu_rates.matmul_flops_per_second(device, dtype, size) for _ in tries)


def reading_ticker(
    console: Console, name: str, keep_waiting: Callable[[], None]
) -> Callable[[int], None]:
    """Return a function to call often with the number of tokens read."""
    next_log = time.monotonic() + _LOG_SECONDS

    def tick(tokens: int) -> None:
        nonlocal next_log
        if time.monotonic() >= next_log:
            console.print(f"Reading {name}: {tokens:,} tokens so far")
            keep_waiting()
            next_log = time.monotonic() + _LOG_SECONDS

    return tick


@contextmanager
def show_progress(
    console: Console, model: nn.Module, first_step: int, steps: int, utilization: Utilization
) -> Iterator[Callable[[float, int], float]]:
    """Yield a function that takes each step's loss and tokens, and returns the tokens a second."""
    bar = Progress(
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        disable=console.quiet or not console.is_interactive,
    )
    task = bar.add_task("", total=steps, completed=first_step)
    started = next_log = time.monotonic()
    step, all_tokens = first_step, 0

    def show(loss: float, tokens: int) -> float:
        nonlocal next_log, step, all_tokens
        now, step, all_tokens = time.monotonic(), step + 1, all_tokens + tokens
        speed = all_tokens / (now - started)
        left = timedelta(seconds=round((now - started) / (step - first_step) * (steps - step)))
        figures = (
            f"loss {loss:.3f}, {speed:,.0f} tokens/s, {_memory(model)}, "
            f"{utilization.describe(speed)}, {left} left"
        )
        bar.update(task, completed=step, description=figures)
        if bar.disable and (now >= next_log or step == steps):
            console.print(f"step {step}/{steps}: {figures}")
            next_log = now + _LOG_SECONDS
        return speed

    with bar:
        yield show


def _memory(model: nn.Module) -> str:
    stats = overbrim.stats(model)
    tiers = f"device {format_size(stats.device_bytes)}, host {format_size(stats.host_bytes)}"
    return f"{tiers}, disk {format_size(stats.disk_bytes)}" if stats.disk_bytes else tiers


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
