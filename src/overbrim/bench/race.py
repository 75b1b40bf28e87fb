"""Runs each workload's contenders in turn, and reports their figures as they arrive."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from overbrim.bench import report
from overbrim.bench.child import PREDICTION, Child
from overbrim.bench.machine import describe_host
from overbrim.bench.workloads import Workload, find_workload
from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform.extras import require, require_transformers

# The first step allocates, and the first update, which opens the second step, compiles.
_WARMUP_STEPS = 2
_PREDICTION_SECONDS = 60


def run_workloads(
    workloads: list[str],
    peers: list[str],
    steps: int,
    timeout: int,
    json_file: Path | None,
    console: Console,
) -> bool:
    """Return whether Overbrim and its baseline finished every workload."""
    chosen = {name: find_workload(name, has_gpu=torch.cuda.is_available()) for name in workloads}
    require_transformers("bench")
    if "fsdp2-liger" in peers and find_spec("liger_kernel") is None:
        raise Unsupported("--peer fsdp2-liger needs Liger's kernels: pip install liger-kernel")
    for name in (name for name, workload in chosen.items() if workload.qlora_rank):
        require("peft", name, "bench")
        require("bitsandbytes", name, "bench")
        if peers:
            raise InvalidInput(f"No peer trains adapters. Run {name} without --peer.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise Unsupported("`overbrim bench` measures one device. Run it without torchrun.")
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
        contenders = [*ours, *peers]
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
    return passed


def _race(
    workload: Workload, contenders: list[str], steps: int, timeout_seconds: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The children do their imports side by side, then take the machine in turn."""
    with ExitStack() as cleanup:
        children = {}
        for contender in contenders:
            children[contender] = Child(contender, workload, _WARMUP_STEPS, steps)
            cleanup.callback(children[contender].kill)
        for child in children.values():
            child.wait_until_idle(timeout_seconds)
        for contender, child in children.items():
            most_seconds = _PREDICTION_SECONDS if contender == PREDICTION else timeout_seconds
            for facts in child.run(most_seconds):
                yield contender, facts
            child.wait_for_exit()
