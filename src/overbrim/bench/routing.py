"""How evenly a mixture's random routers share the workload's tokens among its experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import overbrim
from overbrim.bench.machine import bench_device
from overbrim.bench.models import random_tokens, stock_model, working_dtype
from overbrim.bench.workloads import Workload

_IDLE_LOAD = 0.1


@torch.no_grad()
def measure_routing(workload: Workload) -> dict[str, Any]:
    """Run the first micro-batch through the untrained, unquantized model, and count its routes.

    An expert's load is its rows over the mean of its layer. The model is apart from the
    contenders', which so have no hook. It stays lazy, and holds one weight at a time.
    """
    device = bench_device()
    torch.manual_seed(0)
    with overbrim.lazy_init(), device:
        model = stock_model(workload, working_dtype(device))
    loads: list[Tensor] = []

    def count_rows(experts: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows = args[1].flatten().bincount(minlength=model.config.num_experts).float()
        loads.append(rows / rows.mean())

    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(count_rows)
    model.model(random_tokens(workload)[0].to(device))
    return {
        "busiest_expert_loads": [float(load.max()) for load in loads],
        "idle_expert_shares": [float((load < _IDLE_LOAD).float().mean()) for load in loads],
    }
