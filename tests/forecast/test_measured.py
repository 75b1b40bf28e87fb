"""Forecasts against the runs on an H100 that the manual reports."""

import json
from pathlib import Path

import pytest
import torch

from overbrim.bench.prediction import predict
from overbrim.bench.workloads import WORKLOADS

FIGURES = Path(__file__).parents[2] / "docs" / "figures"


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("qlora-and-64k.json", "context-64k-small-gpu"),
        ("long-context-and-muon.json", "overflow-32k-muon"),
        ("mixtures.json", "moe-qlora-30b"),
    ],
)
def test_a_forecast_is_near_the_measured_run(file, name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    measured = json.loads((FIGURES / file).read_text())["workloads"][name]["results"]["overbrim"]
    found = predict(WORKLOADS[name])
    peaks = measured["peak_gpu_allocated_bytes"], measured["peak_host_bytes"]
    assert (found["peak_device_bytes"], found["peak_host_bytes"]) == pytest.approx(peaks, rel=0.1)
    assert found["step_seconds"] == pytest.approx(measured["step_seconds"], rel=0.2)
