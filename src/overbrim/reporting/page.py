"""The report's page. It loads nothing and runs no script."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from html import escape
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from overbrim.config import format_size
from overbrim.reporting import charts

_WAITS = {"fetch": "waiting for weights", "update": "update", "reduce": "waiting for gradients"}
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 880px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; } h2 { margin: 1.6em 0 .3em; font-size: 1.15em; }
svg text { font-size: 12px; fill: currentColor; } .grid { stroke: #8884; fill: none; }
polyline { fill: none; stroke-width: 2; stroke-linejoin: round; stroke-linecap: round; }
.legend span { display: inline-block; margin-right: 1.4em; }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; }
.bar { display: flex; height: 28px; } table { border-collapse: collapse; width: 100%; }
td, th { text-align: left; padding: .2em .8em .2em 0; border-bottom: 1px solid #8884; }
td:last-child { overflow-wrap: anywhere; }
"""


class StepTime(NamedTuple):
    seconds: float
    waits: dict[str, float]


class MemorySample(NamedTuple):
    seconds: float
    phase: str
    device_bytes: int
    other_bytes: int
    host_bytes: int


@dataclass
class ReportData:
    title: str
    device: str
    ranks: int
    losses: list[float] = field(default_factory=list)
    steps: list[StepTime] = field(default_factory=list)
    # Of the last step:
    samples: list[MemorySample] = field(default_factory=list)
    causes: dict[tuple[str, str], float] = field(default_factory=dict)


def render(run: ReportData) -> str:
    title = escape(run.title)
    body = [f"<h1>{title}</h1><p>{len(run.steps)} steps on {escape(run.device)}"]
    body.append(f", seen from rank 0 of {run.ranks}.</p>" if run.ranks > 1 else ".</p>")
    body += ["<h2>Loss</h2>", _loss(run)]
    if run.steps:
        body += ["<h2>Memory through the last step</h2>", _memory(run)]
        body += ["<h2>Where time went</h2>", _time(run)]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Overbrim: {title}</title><style>{_STYLE}</style>{''.join(body)}</html>\n"
    )


def _loss(run: ReportData) -> str:
    if not run.losses:
        return "<p>No loss was logged. Call <code>log(loss)</code> on the report in each step.</p>"
    steps = range(1, len(run.losses) + 1)
    chart = charts.lines(steps, {"loss": run.losses}, "step", "{:.4g}".format, from_zero=False)
    if hidden := sum(not math.isfinite(loss) for loss in run.losses):
        chart += f"<p>Not finite, and so not drawn: {hidden} of {len(steps)} losses.</p>"
    return chart


def _memory(run: ReportData) -> str:
    series = {
        "model state on the device": [s.device_bytes for s in run.samples],
        "model state on the host": [s.host_bytes for s in run.samples],
    }
    if any(sample.other_bytes for sample in run.samples):
        series["activations and all else on the device"] = [s.other_bytes for s in run.samples]
    starts = [next(group) for _, group in groupby(run.samples, lambda sample: sample.phase)]
    # With accumulation, the first of each phase is enough to tell them apart.
    labels = {sample.phase: 1000 * sample.seconds for sample in reversed(starts)}
    # Whole units, so that the axis falls on round numbers.
    most = max(max(values) for values in series.values())
    unit_bytes = 1024 ** ((max(most, 1).bit_length() - 1) // 10)
    return charts.lines(
        [1000 * sample.seconds for sample in run.samples],
        {name: [value / unit_bytes for value in values] for name, values in series.items()},
        "milliseconds",
        lambda value: format_size(value * unit_bytes).replace(".00", ""),
        labels=[(at, phase) for phase, at in labels.items()],
    )


def _time(run: ReportData) -> str:
    steady = run.steps[2:] or run.steps[-1:]  # The first steps compile kernels and re-plan.
    waits = {text: fmean(s.waits.get(kind, 0.0) for s in steady) for kind, text in _WAITS.items()}
    compute = max(0.0, fmean(step.seconds for step in steady) - sum(waits.values()))
    longest = sorted(run.causes.items(), key=lambda item: -item[1])[:6]
    rows = (
        f"<tr><td>{1000 * seconds:.1f} ms</td><td>{kind}</td><td>{escape(what)}</td></tr>"
        for (kind, what), seconds in longest
    )
    return (
        f"<p>The mean of the last {len(steady)} steps. Compute includes the program's own work, "
        f"such as loading data.</p>{charts.shares({'compute': compute} | waits)}"
        f"<table><tr><th>Longest waits, last step</th><th>On</th><th>For</th></tr>"
        f"{''.join(rows)}</table>"
    )
