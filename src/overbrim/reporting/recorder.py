"""Collect losses, waits and memory samples while a prepared model trains."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from overbrim.engine.engine import Engine
from overbrim.engine.init.prepare import engine_of
from overbrim.errors import InvalidInput
from overbrim.platform.devices import Event
from overbrim.profiling.timeline import Wait
from overbrim.reporting.page import Run, Sample, StepTime, render


@dataclass
class _Lap:
    """From the end of one ``step()`` to the end of the next, as marks on the compute stream."""

    start: Event
    end: Event | None = None
    waits: list[tuple[Wait, str, Event, Event]] = field(default_factory=list)
    samples: list[tuple[Event, Sample]] = field(default_factory=list)


class Report:
    """What ``overbrim.report`` yields."""

    def __init__(self, engine: Engine, title: str) -> None:
        self._device, self._tiers, self._engine = engine.device, engine.tiers, engine
        self._run = Run(title, str(engine.where), engine.world_size)
        self._losses: deque[tuple[Tensor | float, Event]] = deque()
        # Read once the device has passed them, so that recording never makes the host wait.
        self._laps = deque([_Lap(self._device.record_event(timed=True))])
        self._in_wait = False

    def log(self, loss: Tensor | float) -> None:
        """Add a point to the loss curve."""
        if isinstance(loss, Tensor):
            if loss.numel() != 1:
                raise InvalidInput(
                    f"log takes one number, not a tensor of shape {list(loss.shape)}."
                )
            loss = loss.detach().to("cpu", non_blocking=True, copy=True)
        self._losses.append((loss, self._device.record_event()))

    @contextmanager
    def waiting(self, kind: Wait, what: object) -> Iterator[None]:
        if self._in_wait:
            yield
            return
        self._in_wait, start = True, self._device.record_event(timed=True)
        try:
            yield
        finally:
            self._in_wait = False
            self._laps[-1].waits.append(
                (kind, str(what), start, self._device.record_event(timed=True))
            )

    def passed(self, phase: str) -> None:
        state, meter = self._engine.allocated_device_bytes(), self._device.meter
        other = max(0, meter.read().allocated_bytes - state) if meter else 0
        mark = self._device.record_event(timed=True)
        self._laps[-1].samples.append(
            (mark, Sample(0, phase, state, other, self._tiers.on_host.used_bytes))
        )

    def stepped(self) -> None:
        self.passed("update")
        self._laps[-1].end = end = self._device.record_event(timed=True)
        self._laps.append(_Lap(end))
        self._digest()

    def _digest(self) -> None:
        while self._losses and self._losses[0][1].query():
            self._run.losses.append(float(self._losses.popleft()[0]))
        while (end := self._laps[0].end) is not None and end.query():
            lap, by_kind, by_cause = (
                self._laps.popleft(),
                Counter[str](),
                Counter[tuple[str, str]](),
            )
            for kind, what, start, stop in lap.waits:
                seconds = stop.seconds_since(start)
                by_kind.update({kind: seconds})
                by_cause.update({(kind, what): seconds})
            self._run.steps.append(StepTime(end.seconds_since(lap.start), dict(by_kind)))
            self._run.causes = dict(by_cause)
            self._run.samples = [
                sample._replace(seconds=m.seconds_since(lap.start)) for m, sample in lap.samples
            ]

    def _finish(self) -> str:
        self._device.record_event().synchronize()
        self._digest()
        return render(self._run)


def check_report_path(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InvalidInput(f"Cannot write a report to {path}. Name a file in a writable folder.")


@contextmanager
def report(model: nn.Module, path: str | os.PathLike[str]) -> Iterator[Report]:
    """Record the training inside the block, and write it as one HTML page, also after an error.

    Rank 0 writes the page, which shows its own view.
    """
    engine, path = engine_of(model, "report"), Path(path)
    if engine.rank == 0:
        check_report_path(path)
    if engine.timeline.listener is not None:
        raise InvalidInput("This model is already being reported on. End that block first.")
    engine.timeline.listener = recording = Report(engine, type(model).__name__)
    try:
        yield recording
    finally:
        engine.timeline.listener = None
        if engine.rank == 0:
            path.write_text(recording._finish(), encoding="utf-8")
