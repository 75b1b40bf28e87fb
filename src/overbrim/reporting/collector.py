"""Collect losses, waits and memory samples while a prepared model trains."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from overbrim.engine import Engine, engine_of
from overbrim.errors import InvalidInput
from overbrim.platform.devices import Event
from overbrim.reporting.page import MemorySample, ReportData, StepTime, render


@dataclass
class _StepEvents:
    """From the end of one ``step()`` to the end of the next, as events on the compute stream."""

    start: Event
    end: Event | None = None
    waits: list[tuple[str, str, Event, Event]] = field(default_factory=list)
    samples: list[tuple[Event, MemorySample]] = field(default_factory=list)


class Report:
    """What ``overbrim.report`` yields. ``log`` is for the user; the engine calls the rest.

    The training thread calls it, and autograd's thread while that one waits in backward. It records
    events on the current stream, and reads a loss or a step's times only once their event has
    completed. The last item of ``_steps`` is always the step in progress.
    """

    def __init__(self, engine: Engine, title: str) -> None:
        self._engine = engine
        self._data = ReportData(title, str(engine.where), engine.world_size)
        self._losses: deque[tuple[Tensor | float, Event]] = deque()
        # Read once the device has passed them, so that recording never makes the host wait.
        self._steps = deque([_StepEvents(self._engine.record_event(timed=True))])
        self._in_wait = False

    def log(self, loss: Tensor | float) -> None:
        """Add a point to the loss curve, without waiting for the device.

        Args:
            loss: A number, or a tensor with one element. One that is not finite is not drawn.

        Raises:
            InvalidInput: The tensor does not have exactly one element.
        """
        if isinstance(loss, Tensor):
            if loss.numel() != 1:
                raise InvalidInput(
                    f"log takes one number, not a tensor of shape {list(loss.shape)}."
                )
            loss = loss.detach().to("cpu", non_blocking=True, copy=True)
        self._losses.append((loss, self._engine.record_event()))

    @contextmanager
    def waiting(self, kind: str, what: object) -> Iterator[None]:
        if self._in_wait:
            yield
            return
        self._in_wait, start = True, self._engine.record_event(timed=True)
        try:
            yield
        finally:
            self._in_wait = False
            self._steps[-1].waits.append(
                (kind, str(what), start, self._engine.record_event(timed=True))
            )

    def passed(self, phase: str) -> None:
        sample = MemorySample(0, phase, *self._engine.sample_memory())
        self._steps[-1].samples.append((self._engine.record_event(timed=True), sample))

    def stepped(self) -> None:
        self.passed("update")
        self._steps[-1].end = end = self._engine.record_event(timed=True)
        self._steps.append(_StepEvents(end))
        self._read_completed()

    def _read_completed(self) -> None:
        while self._losses and self._losses[0][1].query():
            self._data.losses.append(float(self._losses.popleft()[0]))
        while (end := self._steps[0].end) is not None and end.query():
            step = self._steps.popleft()
            by_kind, by_cause = Counter[str](), Counter[tuple[str, str]]()
            for kind, what, start, stop in step.waits:
                seconds = stop.seconds_since(start)
                by_kind.update({kind: seconds})
                by_cause.update({(kind, what): seconds})
            self._data.steps.append(StepTime(end.seconds_since(step.start), dict(by_kind)))
            self._data.causes = dict(by_cause)
            self._data.samples = [
                sample._replace(seconds=event.seconds_since(step.start))
                for event, sample in step.samples
            ]

    def _finish(self) -> str:
        self._engine.record_event().synchronize()
        self._read_completed()
        return render(self._data)


def check_report_path(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InvalidInput(f"Cannot write a report to {path}. Name a file in a writable folder.")


@contextmanager
def report(model: nn.Module, path: str | os.PathLike[str]) -> Iterator[Report]:
    """Record the training inside the block, and write it as one HTML page, also after an error.

    The page shows the loss, memory by tier through the last step, and where time went. Rank 0
    writes it, from its own view.

    Args:
        model: A prepared model.
        path: The file to write, in a folder that exists.

    Yields:
        A ``Report``, whose ``log(loss)`` adds a point to the loss curve.

    Raises:
        InvalidInput: The model is not prepared or is already being reported on, or ``path``
            cannot be written.

    Example::

        with overbrim.report(model, "run.html") as report:
            for batch in loader:
                report.log(train_step(batch))
    """
    engine, path = engine_of(model, "report"), Path(path)
    if engine.rank == 0:
        check_report_path(path)
    recording = Report(engine, type(model).__name__)
    with engine.timeline.observed_by(recording):
        try:
            yield recording
        finally:
            if engine.rank == 0:
                path.write_text(recording._finish(), encoding="utf-8")
