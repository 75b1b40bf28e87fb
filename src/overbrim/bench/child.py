"""A fresh process for each contender, so that its peaks and its failures are its own."""

from __future__ import annotations

import faulthandler
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from overbrim.bench.unsloth_peer import import_unsloth
from overbrim.bench.workloads import Workload
from overbrim.errors import DoesNotFit, OverbrimError

# In a contender's place, these survey the machine or count a workload's routes, and train nothing.
SURVEY, ROUTING = "survey", "routing"
_EXIT_SECONDS = 60


@dataclass(frozen=True)
class Survey:
    """The work of the one child that measures the rates for all of a run's workloads."""

    workloads: dict[str, Workload]
    predicts: bool


class Child:
    """Starts importing at once, but leaves the device alone until ``run``."""

    def __init__(self, contender: str, work: Workload | Survey, warmup: int, steps: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, contender, work, warmup, steps)
        )
        self._process.start()
        theirs.close()

    def wait_until_idle(self, timeout_seconds: float) -> None:
        """Return when the imports are over, and can no longer disturb another child's timing."""
        self._pipe.poll(timeout_seconds)

    def run(self, timeout_seconds: float) -> Iterator[dict[str, Any]]:
        """Yield what the child measures. The last item, and only that, has a ``status``."""
        deadline = time.monotonic() + timeout_seconds
        try:
            while self._pipe.poll(max(0.0, deadline - time.monotonic())):
                facts = self._pipe.recv()
                if facts is None:
                    self._pipe.send("go")
                    continue
                yield facts
                if "status" in facts:
                    return
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_SECONDS)
            yield _death(self._process.exitcode)
        else:
            self._process.kill()
            yield {"status": "timed out", "error": f"No result after {timeout_seconds:g} s."}

    def wait_for_exit(self) -> None:
        """Return when the child's memory is free for the next one."""
        self._process.join(_EXIT_SECONDS)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _death(exit_code: int | None) -> dict[str, Any]:
    if exit_code == -signal.SIGKILL:
        return {"status": "killed", "error": "SIGKILL, which usually means host memory ran out."}
    if exit_code is not None and exit_code < 0:
        return {"status": "crashed", "error": f"{signal.strsignal(-exit_code)}."}
    return {"status": "crashed", "error": f"The process ended with status {exit_code}."}


def _serve(
    pipe: Connection, contender: str, work: Workload | Survey, warmup: int, steps: int
) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends us.
    # Unsloth must be imported before Transformers, and takes the GPU. So both wait for their turn.
    if contender != "unsloth":
        importlib.import_module("overbrim.bench.measure")
    pipe.send(None)
    pipe.recv()
    try:
        if contender == "unsloth":
            import_unsloth()
        # Slow, and the parent never needs them.
        from overbrim.bench.generation import measure_generation
        from overbrim.bench.grpo import measure_grpo
        from overbrim.bench.measure import measure
        from overbrim.bench.prediction import survey
        from overbrim.bench.routing import measure_routing

        if isinstance(work, Survey):
            survey(work.workloads, work.predicts, pipe.send)
        elif contender == ROUTING:
            pipe.send(measure_routing(work))
        elif work.uses_trl:
            measure_grpo(work, warmup, steps, pipe.send)
        elif work.sampling is not None:
            measure_generation(contender, work, warmup, steps, pipe.send)
        else:
            measure(contender, work, warmup, steps, pipe.send)
    except Exception as error:
        if not isinstance(error, OverbrimError):
            traceback.print_exc()
        full = isinstance(error, torch.OutOfMemoryError | MemoryError | DoesNotFit)
        status = "out of memory" if full else "failed"
        pipe.send({"status": status, "error": f"{type(error).__name__}: {error}"})
    else:
        pipe.send({"status": "ok"})
    if contender != "unsloth":  # Its scratch folder is removed by an ordinary exit.
        # Skip the interpreter's teardown, which would free the model's state piece by piece.
        sys.stdout.flush()
        os._exit(0)
