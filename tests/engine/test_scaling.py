"""Cost that must not grow faster than the job. Calls are counted, since times are noisy."""

import cProfile
import subprocess
import sys

import pytest
import torch
from torch import nn

import overbrim
from tests.support.metered import on_cpu
from tests.support.training import PLANS, adamw

pytestmark = on_cpu


def operations(tensors, options, folder):
    """Yield each operation with its name, in the order in which they must run."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2)))
    optimizer, state = adamw(model), {}
    yield "prepare", lambda: overbrim.prepare(model, optimizer, overbrim.Config(**options))
    yield "backward", lambda: model(torch.ones(1, 8)).sum().backward()
    yield "clip_grad_norm_", lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    yield "clip_grad_value_", lambda: nn.utils.clip_grad_value_(model.parameters(), 1.0)
    yield "step", optimizer.step
    model(torch.ones(1, 8))
    yield "state_dict", lambda: state.update(model.state_dict())
    yield "load_state_dict", lambda: model.load_state_dict(state)
    yield "optimizer.state", lambda: [each["exp_avg"].sum() for each in optimizer.state.values()]
    yield "save", lambda: overbrim.save(folder, model, optimizer)
    yield "load", lambda: overbrim.load(folder, model, optimizer)


def calls(function):
    with cProfile.Profile() as profile:
        function()
    # torch's own load_state_dict tries each key on each child.
    return sum(e.callcount for e in profile.getstats() if "startswith" not in str(e.code))


@pytest.mark.parametrize("chunks", [{}, {"chunk_size": 600}])
@pytest.mark.parametrize("plan", ["device-resident", "host-resident", "host-streamed"])
def test_ten_times_the_tensors(plan, chunks, tmp_path):
    def count(tensors):
        listed = operations(tensors, PLANS[plan] | chunks, tmp_path / str(tensors))
        return {name: calls(function) for name, function in listed}

    count(2)
    few, many = count(60), count(600)
    assert not {name: many[name] / few[name] for name in few if many[name] > 15 * few[name]}


MEASURE = """
import gc, torch, overbrim
from overbrim.platform.heap import trim_heap
def status_bytes(key):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if key in line)
def run(layers, width, **options):
    gc.collect()
    trim_heap()
    before = status_bytes("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")  # Reset VmHWM.
    with overbrim.lazy_init():
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    config = overbrim.Config(precision="bf16", **options)
    _, optimizer = overbrim.prepare(model, torch.optim.AdamW(model.parameters()), config)
    for _ in range(3):
        for _ in range(2):
            model(torch.ones(2, width)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    model(torch.ones(2, width))
    return [(status_bytes(key) - before) / (layers * width**2) for key in ("VmRSS", "VmHWM")]
run(2, 1024, state="host", device_memory="32MiB")
print(*run(96, 1024, state="host", device_memory="32MiB"), *run(2, 4096))
"""


def test_resident_memory_is_near_the_ledger_at_rest_and_at_its_peak():
    """With two layers, one gradient in flight is a byte a parameter, and an fp32 copy of it two."""
    done = subprocess.run(
        [sys.executable, "-c", MEASURE], capture_output=True, text=True, check=True
    )
    bytes_per_parameter = list(map(float, done.stdout.split()))
    assert 13 < min(bytes_per_parameter) <= max(bytes_per_parameter) < 15.5
