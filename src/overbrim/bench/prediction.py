"""What the planner expects of the Overbrim contender, from the workload's shapes alone."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import torch

import overbrim
from overbrim.bench.contenders import config_for, optimizers_for, trained_model
from overbrim.bench.workloads import Workload
from overbrim.forecast.machine import measure_rates


def predict(workload: Workload) -> dict[str, Any]:
    with torch.device("meta"):
        model = trained_model(workload, torch.device("cuda"))
    length = workload.record_len or workload.seq_len  # Packed sequences cost as much as rows.
    tokens = torch.zeros(workload.batch_size * workload.seq_len // length, length, dtype=torch.long)
    found = overbrim.plan(
        model,
        optimizers_for(workload, model),
        config_for(workload, torch.device("cuda")),
        example_inputs={"input_ids": tokens, "labels": tokens},
        ranks=1,
        micro_batches=workload.micro_batches,
    )
    figures = asdict(found)
    if found.rates_measured:
        figures["rates"] = asdict(measure_rates(torch.device("cuda", torch.cuda.current_device())))
    return figures
