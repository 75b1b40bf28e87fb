"""Runs each workload's contenders in turn, and reports their figures as they arrive."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from overbrim.bench import report
from overbrim.bench.child import PREDICTION, ROUTING, Child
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
    for name, workload in chosen.items():
        _check_contenders(name, workload, peers)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise Unsupported("`overbrim bench` measures one device. Run it without torchrun.")
    scoreboard, passed = Scoreboard(steps, json_file, console), True
    for name, workload in chosen.items():
        ours = [*([workload.baseline] if workload.baseline else []), "overbrim"]
        others = workload.sampling.peers if workload.sampling else peers
        contenders = list(dict.fromkeys([*ours, *others]))
        console.print(f"{name}: starting {', '.join(contenders)}")
        # The planner models training on GPUs. It goes first, in a process that then gives all its
        # memory back.
        is_predicted = torch.cuda.is_available() and workload.sampling is None
        probes = [PREDICTION] * is_predicted + [ROUTING] * workload.shape.has_experts
        facts = _race(workload, probes + contenders, steps, timeout)
        results = scoreboard.record(name, workload, facts)
        # A peer that fails is a finding, not a fault of the run.
        passed &= all(results[each]["status"] == "ok" for each in ours)
    return passed


def _check_contenders(name: str, workload: Workload, peers: list[str]) -> None:
    """Raise if a peer cannot train the workload, or if a package that it needs is missing."""
    for peer in peers:
        if workload.sampling is not None:
            reason = "does not generate"
        elif peer == "unsloth" and (workload.lora_rank is None or workload.quantize):
            reason = "trains only adapters on a base that is not quantized"
        elif peer != "unsloth" and workload.lora_rank is not None:
            reason = "trains no adapters"
        elif peer == "fsdp2-liger" and workload.shape.model_type != "llama":
            reason = "trains only Llamas"
        else:
            continue
        raise InvalidInput(f"--peer {peer} {reason} here. Run {name} without it.")
    if "fsdp2-liger" in peers and find_spec("liger_kernel") is None:
        raise Unsupported("--peer fsdp2-liger needs Liger's kernels: pip install liger-kernel")
    if "unsloth" in (workload.baseline, *peers) and find_spec("unsloth") is None:
        raise Unsupported(f"{name} is timed beside Unsloth, which is missing: pip install unsloth")
    if workload.lora_rank is not None:
        require("peft", name, "bench")
    if workload.uses_trl:
        require("trl", name, "bench")
    if workload.baseline == "bitsandbytes":
        require("bitsandbytes", name, "bench")


class Scoreboard:
    """A run's figures. They are printed as they arrive, and written after each contender."""

    def __init__(self, steps: int, json_file: Path | None, console: Console) -> None:
        self._steps, self._json_file, self._console = steps, json_file, console
        self._figures: dict[str, Any] = {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": describe_host(),
            "warmup_steps": _WARMUP_STEPS,
            "workloads": {},
        }
        report.write_json(json_file, self._figures)

    def record(
        self, name: str, workload: Workload, told: Iterable[tuple[str, dict[str, Any]]]
    ) -> dict[str, report.Result]:
        """Take in what each of a workload's processes tells, and return the results."""
        results: dict[str, report.Result] = {}
        predicted: report.Result = {}
        entry = {"settings": asdict(workload), "predicted": predicted, "results": results}
        self._figures["workloads"][name] = entry
        for contender, facts in told:
            if contender == PREDICTION:
                predicted.update(facts)
            elif contender == ROUTING:
                entry.setdefault("routing", {}).update(facts)
            elif line := self._update(contender, workload, results, facts):
                self._console.print(f"{name} {contender}: {line}")
        self._console.print(report.table(name, workload, results), soft_wrap=False)
        if "routing" in entry:
            self._console.print(f"{name}: {report.describe_routing(entry['routing'])}")
        if predicted:
            ours = results.get("overbrim", {"status": "unfinished"})
            self._console.print(f"{name}: {report.compare(predicted, ours)}")
        report.write_json(self._json_file, self._figures)
        return results

    def _update(
        self,
        contender: str,
        workload: Workload,
        results: dict[str, report.Result],
        facts: dict[str, Any],
    ) -> str | None:
        """Add a contender's facts to its result, and return a line to print, if any."""
        if "gpu" in facts:
            self._figures["machine"]["gpu"] = facts.pop("gpu")
        results.setdefault(contender, {"status": "unfinished"}).update(facts)
        if "status" not in facts:
            return report.describe_progress(facts, _WARMUP_STEPS + self._steps)
        report.conclude(contender, workload, results)
        report.write_json(self._json_file, self._figures)
        return report.describe_result(results[contender])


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
