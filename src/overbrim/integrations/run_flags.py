"""What ``overbrim run`` hands down to the processes of a program, in their environment."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from overbrim.config import Config
from overbrim.engine import check_config, stats

# The fields of ``Config`` that were given as flags, in JSON.
FLAGS = "OVERBRIM_RUN"
# A file that any of the processes makes once it has prepared a model.
MARKER = "OVERBRIM_RUN_MARKER"


def flags() -> dict[str, Any]:
    return json.loads(os.environ.get(FLAGS, "{}"))


def with_flags(config: Config | None) -> Config | None:
    """Check the ``Config`` that the program gives, and override its fields with the flags."""
    if config is not None:
        check_config(config)
    return dataclasses.replace(config or Config(), **flags()) if flags() else config


def say(message: str) -> None:
    """Print one line, on the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        print(f"overbrim: {message}", file=sys.stderr, flush=True)


def announce(model: nn.Module) -> None:
    """Under ``overbrim run``, print the plan that a model was just given."""
    if FLAGS not in os.environ:
        return
    if MARKER in os.environ:
        Path(os.environ[MARKER]).touch()
    say(str(stats(model).plan))
