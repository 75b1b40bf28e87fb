"""A progress bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch import nn

import overbrim
from overbrim.config import format_size
from overbrim.finetune.utilization import Utilization

_LOG_SECONDS = 10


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
