"""What ``overbrim run`` hands down to the processes of a program, in their environment."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from overbrim.config import Config, format_size
from overbrim.engine import engine_of

# The fields of ``Config`` that were given as flags, in JSON.
FLAGS = "OVERBRIM_RUN"
# A file that any of the processes makes once it has prepared a model.
MARKER = "OVERBRIM_RUN_MARKER"


def flags() -> dict[str, Any]:
    return json.loads(os.environ.get(FLAGS, "{}"))


def with_flags(config: Config | None) -> Config | None:
    """Flags override the fields of a ``Config`` that the program gives."""
    return dataclasses.replace(config or Config(), **flags()) if flags() else config


def say(message: str) -> None:
    """Print one line, on the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        print(f"overbrim: {message}", file=sys.stderr, flush=True)


def announce(model: nn.Module, optimizers: list[Optimizer], precision: str) -> None:
    """Under ``overbrim run``, print the plan that a model was just given."""
    if FLAGS not in os.environ:
        return
    if MARKER in os.environ:
        Path(os.environ[MARKER]).touch()
    engine = engine_of(model, "")
    members = model if isinstance(model, nn.ModuleList) else [model]
    name = " + ".join(type(member).__name__ for member in members)
    numel = sum(param.numel() for param in model.parameters())
    kinds = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    held, slots = engine.stats(), engine.all_slots()
    streamed = sum(slot.numel for slot in slots if not slot.chunk.resident) / max(numel, 1)
    tiers = {"device": held.device_bytes, "host": held.host_bytes, "disk": held.disk_bytes}
    sizes = ", ".join(f"{format_size(nbytes)} {tier}" for tier, nbytes in tiers.items() if nbytes)
    ranks = f" on each of {engine.world_size} ranks" if engine.world_size > 1 else ""
    say(
        f"{name}, {numel:,} parameters in {precision}, "
        f"{f'trained by {kinds}' if kinds else 'frozen'}: {sizes}{ranks}; "
        f"{streamed:.0%} of the weights streamed"
    )
