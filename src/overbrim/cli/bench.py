"""The options of ``overbrim bench``, and the order in which contenders run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from overbrim.bench import report
from overbrim.bench.child import PREDICTION, Child
from overbrim.bench.machine import describe_host
from overbrim.bench.workloads import WORKLOADS, Workload, find_workload
from overbrim.cli import terminal
from overbrim.cli.extras import require, require_transformers
from overbrim.errors import InvalidInput, Unsupported

# The first step allocates, and the first update, which opens the second step, compiles.
_WARMUP_STEPS = 2
_PREDICTION_SECONDS = 60


class Peer(StrEnum):
    FSDP2 = "fsdp2"
    FSDP2_LIGER = "fsdp2-liger"
    FUSED_CEILING = "fused-ceiling"
    OVERBRIM_FP8 = "overbrim-fp8"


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
) -> None:
    """Time Overbrim beside its baseline on fixed workloads."""
    chosen = {name: find_workload(name, has_gpu=torch.cuda.is_available()) for name in workloads}
    require_transformers("bench")
    if Peer.FSDP2_LIGER in (peer or ()) and find_spec("liger_kernel") is None:
        raise Unsupported("--peer fsdp2-liger needs Liger's kernels: pip install liger-kernel")
    for name in (name for name, workload in chosen.items() if workload.qlora_rank):
        require("peft", name, "bench")
        require("bitsandbytes", name, "bench")
        if peer:
            raise InvalidInput(f"No peer trains adapters. Run {name} without --peer.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise Unsupported("`overbrim bench` measures one device. Run it without torchrun.")
    console = terminal.console()
    figures: dict[str, Any] = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": describe_host(),
        "warmup_steps": _WARMUP_STEPS,
        "workloads": {},
    }
    report.write_json(json_file, figures)
    passed = True
    for name, workload in chosen.items():
        results: dict[str, report.Result] = {}
        predicted: report.Result = {}
        entry = {"settings": asdict(workload), "predicted": predicted, "results": results}
        figures["workloads"][name] = entry
        ours = [*([workload.baseline] if workload.baseline else []), "overbrim"]
        contenders = [*ours, *dict.fromkeys(each.value for each in peer or ())]
        console.print(f"{name}: starting {', '.join(contenders)}")
        # The planner models GPUs. It goes first, in a process that then gives all its memory back.
        runners = [PREDICTION] * torch.cuda.is_available() + contenders
        for contender, facts in _race(workload, runners, steps, timeout):
            if contender == PREDICTION:
                predicted.update(facts)
                continue
            if "gpu" in facts:
                figures["machine"]["gpu"] = facts.pop("gpu")
            results.setdefault(contender, {"status": "unfinished"}).update(facts)
            line = report.describe_progress(facts, _WARMUP_STEPS + steps)
            if "status" in facts:
                report.conclude(contender, workload, results)
                report.write_json(json_file, figures)
                line = report.describe_result(results[contender])
            if line:
                console.print(f"{name} {contender}: {line}")
        console.print(report.table(name, results), soft_wrap=False)
        if predicted:
            console.print(f"{name}: {report.compare(predicted, results['overbrim'])}")
            report.write_json(json_file, figures)
        # A peer that fails is a finding, not a fault of the run.
        passed &= all(results[each]["status"] == "ok" for each in ours)
    if not passed:
        raise typer.Exit(1)


def _race(
    workload: Workload, contenders: list[str], laps: int, timeout_seconds: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The children do their imports side by side, then take the machine in turn."""
    with ExitStack() as cleanup:
        children = {}
        for contender in contenders:
            children[contender] = Child(contender, workload, _WARMUP_STEPS, laps)
            cleanup.callback(children[contender].kill)
        for child in children.values():
            child.wait_until_idle(timeout_seconds)
        for contender, child in children.items():
            most_seconds = _PREDICTION_SECONDS if contender == PREDICTION else timeout_seconds
            for facts in child.run(most_seconds):
                yield contender, facts
            child.wait_for_exit()
