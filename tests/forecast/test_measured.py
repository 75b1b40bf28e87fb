"""Forecasts against the runs on an H100 that the manual reports."""

import json
from pathlib import Path

import pytest
import torch

from overbrim.bench.prediction import predict
from overbrim.bench.workloads import WORKLOADS

FIGURES = Path(__file__).parents[2] / "docs" / "figures"


@pytest.mark.parametrize("name", ["context-64k-small-gpu", "overflow-32k-muon", "moe-qlora-30b"])
def test_a_forecast_is_near_the_measured_run(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runs = [json.loads(path.read_text())["workloads"] for path in FIGURES.glob("*.json")]
    [measured] = [run[name]["results"]["overbrim"] for run in runs if name in run]
    found = predict(WORKLOADS[name])
    peaks = measured["peak_gpu_allocated_bytes"], measured["peak_host_bytes"]
    assert (found["peak_device_bytes"], found["peak_host_bytes"]) == pytest.approx(peaks, rel=0.1)
    assert found["step_seconds"] == pytest.approx(measured["step_seconds"], rel=0.2)
