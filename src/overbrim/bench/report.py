"""Turns raw measurements into figures, a table and a JSON file."""

from __future__ import annotations

import json
import math
import statistics
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from overbrim.bench.least_time import least_time
from overbrim.bench.workloads import Workload
from overbrim.config import format_size
from overbrim.errors import InvalidInput

Result = dict[str, Any]
# What a step of a workload that generates may report, and how each figure is printed.
_STEP_FIGURES = {
    "step_seconds": "{:.3f} s in all",
    "train_seconds": "training {:.3f} s",
    "generate_seconds": "generate() {:.3f} s",
    "generate_ms_per_token": "or {:.2f} ms a token",
    "first_token_seconds": "first token after {:.3f} s",
    "decode_ms_per_token": "then {:.2f} ms a token",
}


def conclude(name: str, workload: Workload, results: dict[str, Result]) -> None:
    """Add the figures that follow from a contender's measurements."""
    result = results[name]
    if result["status"] != "ok":
        return
    if workload.sampling is not None:
        _conclude_sampling(workload, result, results.get(workload.baseline or "", {}))
        return
    # The mean, since background work that leaves one step lands in another.
    seconds = result["step_seconds"] = statistics.fmean(result["lap_seconds"])
    result["tokens_per_second"] = workload.tokens_per_step / seconds
    if baseline_seconds := results.get(workload.baseline or "", {}).get("step_seconds"):
        result["share_of_baseline"] = baseline_seconds / seconds
    if "stats" in result and workload.host_cap_bytes:
        result["host_allowance_bytes"] = workload.host_cap_bytes + (4 << 30)
    elif "stats" in result:
        itemsize = 8 if workload.moments == "int8" else 14
        result["host_allowance_bytes"] = itemsize * result["stats"]["host_parameters"] + (4 << 30)
    _check_losses(result, must_fall=not name.endswith("ceiling"))


def add_least_time(
    result: Result, workload: Workload, flops: float, rates: dict[str, float]
) -> None:
    """Add what the machine's rates allow for the plan that Overbrim ended with."""
    if result["status"] == "ok":
        least = result["least_time"] = least_time(workload, flops, result["stats"]["plan"], rates)
        result.update(flops_per_step=flops, matrix_flops_per_second=rates["half_flops_per_second"])
        result["share_of_matrix_speed"] = least["matmul_seconds"] / result["step_seconds"]


def _conclude_sampling(workload: Workload, result: Result, baseline: Result) -> None:
    """Add the mean of each figure over the timed steps, and check that the model trained."""
    timed = [step for step in result["steps"] if not step["warmup"]]
    for key in _STEP_FIGURES:
        if key in timed[0]:
            result[key] = statistics.fmean(step[key] for step in timed)
    result["lap_seconds"] = [step["step_seconds"] for step in timed]
    if "generate_seconds" in result:
        result["generate_share"] = result["generate_seconds"] / result["step_seconds"]
    if "train_seconds" in baseline and "train_seconds" in result:
        result["share_of_baseline"] = baseline["train_seconds"] / result["train_seconds"]
    if "losses" in result:
        _check_losses(result, must_fall=True)
    # GRPO's loss is near zero at every step, so only its gradients show that it trains.
    if workload.uses_trl and not all(norms := result["grad_norms"]):
        result.update(status="did not train", error=f"The gradients' norms were {norms}.")


def _check_losses(result: Result, *, must_fall: bool) -> None:
    losses = result["losses"]
    result["losses"] = [loss if math.isfinite(loss) else None for loss in losses]  # Strict JSON.
    if None in result["losses"] or (must_fall and losses[-1] >= losses[0]):
        shown = ", ".join(f"{loss:.4f}" for loss in losses)
        result.update(status="loss did not fall", error=f"The losses were {shown}.")


def describe_progress(facts: Result, steps: int) -> str | None:
    if "prepare_seconds" in facts:
        line = (
            f"{facts['parameters']:,} parameters, {facts['trainable_parameters']:,} of them "
            f"trained, ready in {facts['prepare_seconds']:.1f} s"
        )
        return f"{line}; {_describe_state(facts['stats'])}" if "stats" in facts else line
    if "steps_begun" in facts:
        latest = "".join(f", latest {seconds:.3f} s" for seconds in facts["lap_seconds"][-1:])
        return f"step {facts['steps_begun']}/{steps}{latest}"
    if "steps" in facts:
        step = facts["steps"][-1]
        kind = "warm-up step" if step["warmup"] else "step"
        return f"{kind} {len(facts['steps'])}: {_describe_step(step)}"
    return None


def _describe_step(figures: Result) -> str:
    shown = (style.format(figures[key]) for key, style in _STEP_FIGURES.items() if key in figures)
    return ", ".join(shown)


def _describe_sampling(result: Result) -> str:
    parts = [f"mean of the timed steps: {_describe_step(result)}"]
    if "train_seconds" in result and "generate_share" in result:
        parts.append(f"{result['generate_share']:.0%} of a step is generation")
    if "share_of_baseline" in result:
        parts.append(f"trains at {result['share_of_baseline']:.2f} of the baseline's speed")
    if "stats" in result:
        parts.append(_describe_state(result["stats"]))
    return "; ".join(parts)


def describe_result(result: Result) -> str:
    if result["status"] != "ok":
        return f"{result['status']}. {result['error']}"
    if "steps" in result:
        return _describe_sampling(result)
    each = " ".join(f"{seconds:.3f}" for seconds in result["lap_seconds"])
    losses = result["losses"]
    parts = [f"{result['step_seconds']:.3f} s a step (steps of {each})"]
    if "share_of_baseline" in result:
        parts.append(f"{result['share_of_baseline']:.2f} of the baseline's speed")
    if "share_of_matrix_speed" in result:
        parts.append(f"MFU {result['share_of_matrix_speed']:.0%} of the measured matmul rate")
    parts.append(f"{result['two_steps_seconds']:.1f} s to the end of the second step")
    parts.append(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    if "clipped_steps" in result:
        parts.append(f"{result['clipped_steps']} of {len(losses) - 1} updates clipped")
    if "stats" in result:
        parts.append(_describe_state(result["stats"]))
        parts.append(
            f"host peak {format_size(result['peak_host_bytes'])} of an allowance of "
            f"{format_size(result['host_allowance_bytes'])}"
        )
    return "; ".join(parts)


def describe_leads(results: dict[str, Result]) -> str | None:
    """Give Overbrim's speed as a multiple of that of each contender that did the same steps."""
    seconds = {
        name: result["step_seconds"]
        for name, result in results.items()
        if result["status"] == "ok" and "tokens_per_second" in result
    }
    if (ours := seconds.pop("overbrim", None)) is None or not seconds:
        return None
    leads = (f"{theirs / ours:.2f} of {name}" for name, theirs in seconds.items())
    return f"Overbrim's speed is {', '.join(leads)}"


def describe_limits(rates: dict[str, float] | None, ours: Result) -> str | None:
    if rates is None:
        return None
    line = (
        f"the host updates at {rates['host_update_bytes_per_second'] / 1e9:.0f} GB/s, PCIe moves "
        f"{rates['link_bytes_per_second'] / 1e9:.0f} GB/s one way and "
        f"{rates['duplex_bytes_per_second'] / 1e9:.0f} each way at once, and matmuls run at "
        f"{rates['half_flops_per_second'] / 1e12:.0f} TFLOP/s"
    )
    if least := ours.get("least_time"):
        line += (
            f"; these allow {least['step_seconds']:.3f} s a step (matmuls "
            f"{least['matmul_seconds']:.3f}, host {least['host_seconds']:.3f}, PCIe "
            f"{least['pcie_seconds']:.3f}), and Overbrim took {ours['step_seconds']:.3f}"
        )
    return line


def describe_routing(routing: Result) -> str:
    if routing["status"] != "ok":
        return f"routing was not measured. {routing['error']}"
    loads, idle = routing["busiest_expert_loads"], routing["idle_expert_shares"]
    return (
        f"a layer's busiest expert gets {statistics.median(loads):.1f} times an even share "
        f"({min(loads):.1f} to {max(loads):.1f}), and {statistics.fmean(idle):.0%} of the experts "
        "get under a tenth of one"
    )


def _describe_state(stats: dict[str, int]) -> str:
    return (
        f"state: device {format_size(stats['device_bytes'])} "
        f"(peak {format_size(stats['peak_device_bytes'])}), "
        f"host {format_size(stats['host_bytes'])} for {stats['host_parameters']:,} parameters, "
        f"disk {format_size(stats['disk_bytes'])}"
    )


_COLUMNS = (
    ("s a\nstep", "step_seconds", 1, ".3f"),
    ("share", "share_of_baseline", 1, ".2f"),
    ("tokens\n/s", "tokens_per_second", 1, ".0f"),
    ("GPU\nGiB", "peak_gpu_allocated_bytes", 1 << 30, ".1f"),
    ("reserved\nGiB", "peak_gpu_reserved_bytes", 1 << 30, ".1f"),
    ("host\nGiB", "peak_host_bytes", 1 << 30, ".1f"),
    ("ready\ns", "prepare_seconds", 1, ".1f"),
)
_SAMPLING_COLUMNS = (
    _COLUMNS[0],
    ("train\ns", "train_seconds", 1, ".3f"),
    _COLUMNS[1],
    ("call\ns", "generate_seconds", 1, ".3f"),
    ("first\ns", "first_token_seconds", 1, ".3f"),
    ("decode\nms", "decode_ms_per_token", 1, ".2f"),
    _COLUMNS[3],
    _COLUMNS[5],
)


def table(name: str, workload: Workload, results: dict[str, Result]) -> Table:
    columns = _COLUMNS if workload.sampling is None else _SAMPLING_COLUMNS
    grid = Table(name, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for heading, *_ in columns:
        grid.add_column(heading, justify="right")
    grid.add_column("status")
    for contender, result in results.items():
        cells = [
            format(result[key] / unit, style) if key in result else "-"
            for _, key, unit, style in columns
        ]
        grid.add_row(contender, *cells, result["status"])
    return grid


_PREDICTED = (
    ("GPU peak", "peak_device_bytes", "peak_gpu_allocated_bytes", format_size),
    ("host peak", "peak_host_bytes", "peak_host_bytes", format_size),
    ("step", "step_seconds", "step_seconds", "{:.3f} s".format),
)


def compare(predicted: Result, measured: Result) -> str:
    """Set the planner's figures beside the measured ones, and add its errors to them."""
    if predicted["status"] != "ok":
        return f"no prediction. {predicted['error']}"
    parts, errors = [], predicted.setdefault("relative_errors", {})
    for label, key, measured_key, show in _PREDICTED:
        parts.append(f"{label} {show(predicted[key])}")
        if measured["status"] == "ok" and (actual := measured.get(measured_key)):
            errors[key] = predicted[key] / actual - 1
            parts[-1] += f" (measured {show(actual)}, {errors[key]:+.1%})"
    return "predicted " + "; ".join(parts)


def write_json(path: Path | None, report: dict[str, Any]) -> None:
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
    except OSError as error:
        raise InvalidInput(f"Cannot write --json {path}: {error.strerror}.") from error
