"""The machine's rates, and what the planner expects of Overbrim from a workload's shapes alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

import overbrim
from overbrim.bench.contenders import config_for, optimizers_for, trained_model
from overbrim.bench.machine import bench_device
from overbrim.bench.models import example_inputs, flops_per_step
from overbrim.bench.workloads import Workload
from overbrim.errors import OverbrimError
from overbrim.forecast.machine import measure_rates


def survey(
    workloads: dict[str, Workload], predicts: bool, tell: Callable[[dict[str, Any]], None]
) -> None:
    """Tell the rates, and then what is known of each workload before it runs."""
    tell({"rates": asdict(measure_rates(bench_device()))})
    for name, workload in workloads.items():
        tell({"workload": name, "flops_per_step": flops_per_step(workload)})
    for name, workload in workloads.items() if predicts else ():
        try:
            predicted = {"status": "ok", **predict(workload)}
        except OverbrimError as error:
            predicted = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        tell({"workload": name, "predicted": predicted})


def predict(workload: Workload) -> dict[str, Any]:
    with torch.device("meta"):
        model = trained_model(workload, torch.device("cuda"))
    found = overbrim.plan(
        model,
        optimizers_for(workload, model),
        config_for(workload, torch.device("cuda")),
        example_inputs=example_inputs(workload),
        ranks=1,
        micro_batches=workload.micro_batches,
    )
    figures = asdict(found)
    if found.rates_measured:
        figures["rates"] = asdict(measure_rates(torch.device("cuda", torch.cuda.current_device())))
    return figures
