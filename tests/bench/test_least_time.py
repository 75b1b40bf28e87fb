"""The machine's rates, and the least time that they allow."""

import io
import json
from dataclasses import asdict, replace

import pytest
import torch
from rich.console import Console

from overbrim.bench import prediction
from overbrim.bench.child import SURVEY
from overbrim.bench.least_time import least_time
from overbrim.bench.measure import measure
from overbrim.bench.race import Scoreboard
from overbrim.bench.workloads import WORKLOADS
from overbrim.planner.rates import Rates

RATES = {
    "half_flops_per_second": 700e12,
    "host_update_bytes_per_second": 130e9,
    "link_bytes_per_second": 40e9,
    "duplex_bytes_per_second": 25e9,
}


@pytest.mark.parametrize(
    ("name", "on_host", "streamed", "host_seconds", "pcie_seconds"),
    [
        ("lora", 0, 0, 0, 0),
        ("overflow", 5e9, 0, 1, 0.4),  # 10 GB each way at once
        ("overflow-32k", 5e9, 1e9, 1, 0.68),  # 8 + 16 GB up, and 10 down
        ("capacity-int8", 13e9, 0, 1.4, 1.04),
        ("flux-lora", 0, 10e9, 0, 1),  # 40 GB up alone
        ("qlora-70b", 0, 40e9, 0, 1),
    ],
)
def test_the_slowest_of_three_sets_the_least_time(
    name, on_host, streamed, host_seconds, pcie_seconds
):
    plan = {"host_parameters": on_host, "streamed_parameters": streamed}
    assert least_time(WORKLOADS[name], 350e12, plan, RATES) == pytest.approx(
        {
            "matmul_seconds": 0.5,
            "host_seconds": host_seconds,
            "pcie_seconds": pcie_seconds,
            "step_seconds": max(0.5, host_seconds, pcie_seconds),
        }
    )


def test_one_survey_serves_every_workload_of_a_run(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(prediction, "measure_rates", lambda device: Rates(**RATES))
    cramped = replace(WORKLOADS["tiny"], gpu_cap_bytes=1000)  # on the GPU that is planned for
    workloads, told = {"cramped": cramped, "flux": WORKLOADS["tiny-flux-lora"]}, []
    prediction.survey(workloads, True, lambda facts: told.append((SURVEY, facts)))
    printed = io.StringIO()
    scoreboard = Scoreboard(1, tmp_path / "figures.json", Console(file=printed, soft_wrap=True))
    for name, workload in workloads.items():
        measure("overbrim", workload, 2, 1, lambda facts: told.append(("overbrim", facts)))
        scoreboard.record(name, workload, [*told, ("overbrim", {"status": "ok"})])
        told.clear()
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["machine"]["rates"] == asdict(Rates(**RATES))
    full, adapters = figures["workloads"].values()
    assert (full["predicted"]["status"], adapters["predicted"]["status"]) == ("failed", "ok")
    ours = full["results"]["overbrim"]
    assert ours["least_time"]["host_seconds"] == 26 * ours["stats"]["host_parameters"] / 130e9 > 0
    assert adapters["results"]["overbrim"]["least_time"]["pcie_seconds"] > 0
    assert printed.getvalue().count("130 GB/s, PCIe moves 40 GB/s one way and 25 each") == 2
    assert printed.getvalue().count("these allow") == 2
