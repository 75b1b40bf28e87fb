"""Runs each workload's contenders in turn, and reports their figures as they arrive."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from overbrim.bench import report
from overbrim.bench.child import ROUTING, SURVEY, Child, Survey
from overbrim.bench.machine import describe_host
from overbrim.bench.workloads import Workload, find_workload
from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform.extras import require, require_transformers

# The first step allocates, and the first update, which opens the second step, compiles.
_WARMUP_STEPS = 2
_SURVEY_SECONDS = 60  # for the rates, and for each workload
# What a contender needs, by a word in its name: the module, and the package that installs it.
_PEER_PACKAGES = {
    "unsloth": ("unsloth", "unsloth"),
    "deepspeed": ("deepspeed", "deepspeed"),
    "liger": ("liger_kernel", "liger-kernel"),
}


def run_workloads(
    workloads: list[str],
    peers: list[str],
    steps: int,
    timeout: int,
    json_file: Path | None,
    console: Console,
    skipped: Collection[str] = (),
) -> bool:
    """Return whether Overbrim and its baseline, unless skipped, finished every workload."""
    has_gpu = torch.cuda.is_available()
    chosen = {name: find_workload(name, has_gpu=has_gpu) for name in workloads}
    require_transformers("bench")
    fields = {name: _choose_contenders(name, each, peers, skipped) for name, each in chosen.items()}
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise Unsupported("`overbrim bench` measures one device. Run it without torchrun.")
    # The planner models training on GPUs. The survey goes first, in a process that then gives all
    # its memory back.
    trained = {name: each for name, each in chosen.items() if each.sampling is None}
    predicts = "prediction" not in skipped and "overbrim" not in skipped
    work: dict[str, Workload | Survey] = {SURVEY: Survey(trained, predicts)} if has_gpu else {}
    scoreboard, passed = Scoreboard(steps, json_file, console), True
    with _Turns(steps, timeout) as turns:
        for name, workload in chosen.items():
            console.print(f"{name}: starting {', '.join(fields[name])}")
            work |= dict.fromkeys([ROUTING] * workload.shape.has_experts + fields[name], workload)
            results = scoreboard.record(name, workload, turns.take(work))
            work = {}
            # A peer that fails is a finding, not a fault of the run.
            ours = results.keys() & {workload.baseline, "overbrim"}
            passed &= all(results[each]["status"] == "ok" for each in ours)
        turns.finish()
    return passed


def _choose_contenders(
    name: str, workload: Workload, peers: list[str], skipped: Collection[str]
) -> list[str]:
    """Return a workload's contenders in order. Raise if one cannot run it, or lacks a package."""
    for peer in peers:
        if reason := _objection(peer, workload):
            raise InvalidInput(f"--peer {peer} {reason} here. Run {name} without it.")
    ours = {"baseline": workload.baseline, "overbrim": "overbrim"}
    others = workload.sampling.peers if workload.sampling else peers
    kept = [each for role, each in ours.items() if each and role not in skipped]
    if not (contenders := list(dict.fromkeys([*kept, *others]))):
        raise InvalidInput(f"--skip leaves nothing to run in {name}. Skip less, or add a --peer.")
    for contender in contenders:
        for word, (module, package) in _PEER_PACKAGES.items():
            if word in contender and find_spec(module) is None:
                raise Unsupported(
                    f"{name} is timed beside {contender}, which needs: pip install {package}"
                )
    for package, needed in {
        "peft": workload.lora_rank is not None,
        "diffusers": workload.shape.is_flux,
        "trl": workload.uses_trl,
        "bitsandbytes": "bitsandbytes" in contenders,
    }.items():
        if needed:
            require(package, name, "bench")
    return contenders


def _objection(peer: str, workload: Workload) -> str | None:
    has_adapters = workload.lora_rank is not None
    if workload.sampling is not None:
        return "does not generate"
    if workload.shape.is_flux:
        return "trains only language models"
    if peer == "unsloth":
        fits = has_adapters and not workload.quantize
        return None if fits else "trains only adapters on a base that is not quantized"
    if peer.endswith("liger") and workload.shape.model_type != "llama":
        return "trains only Llamas"
    if peer.startswith("deepspeed") and not has_adapters and not torch.cuda.is_available():
        return "needs a CUDA GPU for Reflow, and torch finds none"
    if has_adapters and not peer.startswith(("fsdp2", "deepspeed")):
        return "trains no adapters"
    if has_adapters and (workload.quantize or workload.shape.has_experts):
        return "trains no adapters on experts or on a quantized base"
    return None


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
        self._surveyed: dict[str, dict[str, Any]] = defaultdict(dict)  # by workload
        report.write_json(json_file, self._figures)

    def record(
        self, name: str, workload: Workload, told: Iterable[tuple[str, dict[str, Any]]]
    ) -> dict[str, report.Result]:
        """Take in what each of a workload's processes tells, and return the results."""
        results: dict[str, report.Result] = {}
        entry = self._surveyed[name]
        entry.update(settings=asdict(workload), results=results)
        self._figures["workloads"][name] = entry
        for contender, facts in told:
            if contender == SURVEY:
                self._record_survey(facts)
            elif contender == ROUTING:
                entry.setdefault("routing", {}).update(facts)
            elif line := self._update(contender, workload, entry, facts):
                self._console.print(f"{name} {contender}: {line}")
        self._console.print(report.table(name, workload, results), soft_wrap=False)
        if "routing" in entry:
            self._console.print(f"{name}: {report.describe_routing(entry['routing'])}")
        ours = results.get("overbrim", {"status": "unfinished"})
        rates = self._figures["machine"]["rates"]
        for line in report.describe_leads(results), report.describe_limits(rates, ours):
            if line:
                self._console.print(f"{name}: {line}")
        if "predicted" in entry:
            self._console.print(f"{name}: {report.compare(entry['predicted'], ours)}")
        report.write_json(self._json_file, self._figures)
        return results

    def _record_survey(self, facts: dict[str, Any]) -> None:
        if "workload" in facts:
            self._surveyed[facts.pop("workload")].update(facts)
        elif "rates" in facts:
            self._figures["machine"].update(facts)
        elif facts["status"] != "ok":
            self._console.print(f"The rates and predictions are incomplete. {facts['error']}")

    def _update(
        self, contender: str, workload: Workload, entry: dict[str, Any], facts: dict[str, Any]
    ) -> str | None:
        """Add a contender's facts to its result, and return a line to print, if any."""
        results, rates = entry["results"], self._figures["machine"]["rates"]
        if "gpu" in facts:
            self._figures["machine"]["gpu"] = facts.pop("gpu")
        results.setdefault(contender, {"status": "unfinished"}).update(facts)
        if "status" not in facts:
            return report.describe_progress(facts, _WARMUP_STEPS + self._steps)
        report.conclude(contender, workload, results)
        if contender == "overbrim" and "flops_per_step" in entry:
            report.add_least_time(results[contender], workload, entry["flops_per_step"], rates)
        report.write_json(self._json_file, self._figures)
        return report.describe_result(results[contender])


class _Turns(ExitStack):
    """Gives the machine to one child at a time, and kills those that are left at its end."""

    def __init__(self, steps: int, timeout_seconds: float) -> None:
        super().__init__()
        self._steps, self._timeout_seconds = steps, timeout_seconds
        self._leaving: Child | None = None

    def take(self, work: dict[str, Workload | Survey]) -> Iterator[tuple[str, dict[str, Any]]]:
        """The children import side by side, while the last workload's last child exits."""
        children = {}
        for contender, each in work.items():
            children[contender] = Child(contender, each, _WARMUP_STEPS, self._steps)
            self.callback(children[contender].kill)
        for child in children.values():
            child.wait_until_idle(self._timeout_seconds)
        for contender, child in children.items():
            self.finish()
            self._leaving, most_seconds = child, self._timeout_seconds
            if isinstance(survey := work[contender], Survey):
                most_seconds = _SURVEY_SECONDS * (1 + len(survey.workloads))
            for facts in child.run(most_seconds):
                yield contender, facts

    def finish(self) -> None:
        """Wait until the latest child has exited, and its memory is free."""
        if self._leaving is not None:
            self._leaving.wait_for_exit()
