"""What ``overbrim run`` hands down to the processes of a program, in their environment."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from overbrim.config import Config
from overbrim.errors import InvalidInput

# The fields of ``Config`` that were given as flags, in JSON.
FLAGS = "OVERBRIM_RUN"
# A file that any of the processes makes once it has prepared a model.
MARKER = "OVERBRIM_RUN_MARKER"

_trains_with_flags = False


def flags() -> dict[str, Any]:
    return json.loads(os.environ.get(FLAGS, "{}"))


def with_flags(config: Config | None) -> Config | None:
    """Override the fields of the ``Config`` that the program gives with the flags."""
    return dataclasses.replace(config or Config(), **flags()) if flags() else config


def say(message: str) -> None:
    """Print one line, on the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        print(f"overbrim: {message}", file=sys.stderr, flush=True)


@functools.cache
def say_once(message: str) -> None:
    """``say``, unless this process has said the same already."""
    say(message)


def mark_prepared() -> None:
    """Tell ``overbrim run`` that the program has prepared a model."""
    if MARKER in os.environ:
        Path(os.environ[MARKER]).touch()


def announce(plan: object, *, trains: bool) -> None:
    """Under ``overbrim run``, print the plan of a model that was just prepared with the flags."""
    global _trains_with_flags
    if FLAGS in os.environ:
        _trains_with_flags |= trains
        say(str(plan))


def check_in_force(optimizer: object) -> None:
    """Raise, before an optimizer's step, if the flags have reached no model that trains."""
    if not _trains_with_flags and (given := flags()):
        named = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        raise InvalidInput(
            f"overbrim run's {named} had no effect: {type(optimizer).__name__} is taking a step, "
            "and no model has been prepared for training. Give the model and its optimizer to an "
            "Accelerator, a Trainer or overbrim.prepare, or leave the flags out."
        )
