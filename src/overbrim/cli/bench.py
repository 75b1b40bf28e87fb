"""The options of ``overbrim bench``."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from overbrim.bench.race import run_workloads
from overbrim.bench.workloads import WORKLOADS
from overbrim.cli import terminal


class Peer(StrEnum):
    DEEPSPEED = "deepspeed"
    DEEPSPEED_LIGER = "deepspeed-liger"
    FSDP2 = "fsdp2"
    FSDP2_LIGER = "fsdp2-liger"
    FUSED_CEILING = "fused-ceiling"
    OVERBRIM_FP8 = "overbrim-fp8"
    UNSLOTH = "unsloth"


class Part(StrEnum):
    BASELINE = "baseline"
    OVERBRIM = "overbrim"
    PREDICTION = "prediction"


def bench(
    workloads: Annotated[
        list[str], typer.Argument(metavar="WORKLOAD...", help=f"Any of: {', '.join(WORKLOADS)}.")
    ],
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write every figure here.")
    ] = None,
    peer: Annotated[list[Peer] | None, typer.Option(help="Also run this one. Repeatable.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after two of warm-up.")] = 5,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds that a contender may take.")] = 900,
    skip: Annotated[list[Part] | None, typer.Option(help="Leave this out. Repeatable.")] = None,
) -> None:
    """Time Overbrim beside its baseline on fixed workloads."""
    peers = [each.value for each in dict.fromkeys(peer or ())]
    skipped = {each.value for each in skip or ()}
    if not run_workloads(workloads, peers, steps, timeout, json_file, terminal.console(), skipped):
        raise typer.Exit(1)
