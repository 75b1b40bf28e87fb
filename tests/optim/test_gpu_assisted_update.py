"""The device's share of the host's update. Without a GPU, the late device stands in for one."""

import gc
import itertools
import operator
import threading
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

import overbrim
from overbrim.engine.preparation.api import engine_of
from overbrim.kernels import codes
from overbrim.memory import host
from overbrim.memory.ledger import TotalLedger
from overbrim.memory.pinned_pool import PinnedPool
from overbrim.optim import gpu_assisted_update, host_update
from tests.engine.test_loop import Pair
from tests.support.training import PLANS, STREAMED, Loop, adamw, assert_same, check, prepare, train
from tests.support.training_cases import CASES, WIDTH, device

pytestmark = pytest.mark.any_device
CASES = {case.name: case for case in CASES}
# Its parameters span several slices, and start inside blocks of 8-bit moments.
ODD_LAYERS = replace(
    CASES["plain"],
    build=lambda: nn.Sequential(nn.Linear(WIDTH, 37), nn.Linear(37, 23), nn.Linear(23, WIDTH)),
)


@pytest.fixture
def assisted(monkeypatch):
    """Make small slices, and a host so slow that the device gets most. Yield those it took."""
    taken, step, drain = [], gpu_assisted_update._step_in_buffer, host_update._drain

    def drain_late(tasks):
        deadline = time.monotonic() + 0.2
        while operator.length_hint(tasks) > 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        drain(tasks)

    monkeypatch.setattr(host_update, "TASK_NUMEL", codes.BLOCK_NUMEL)
    monkeypatch.setattr(host_update, "_drain", drain_late)
    monkeypatch.setattr(gpu_assisted_update, "_LEAST_NUMEL", 1)
    monkeypatch.setattr(
        gpu_assisted_update, "_step_in_buffer", lambda *a: (taken.append(a[-1]), step(*a))
    )
    monkeypatch.setattr(gpu_assisted_update, "is_gpu", lambda device: True)
    if torch.cuda.is_available():  # Only mapped buffers can be pinned, and tiny ones are not.
        monkeypatch.setattr(host, "_LEAST_MAPPED_BYTES", 1)
    return taken


@pytest.mark.parametrize("case", [ODD_LAYERS, CASES["step_branch"]], ids=["odd", "branch"])
@pytest.mark.parametrize("plan", ["host-resident", "host-streamed"])
def test_training_matches_plain_pytorch(assisted, case, plan):
    check(case, PLANS[plan] | {"chunk_size": 3000})
    assert assisted


@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_no_bit_depends_on_who_takes_a_slice(assisted, monkeypatch, precision, moments):
    options = STREAMED | {"precision": precision, "moments": moments, "chunk_size": 3000}
    helped, count = train(ODD_LAYERS, Loop(), options), len(assisted)
    monkeypatch.setattr(gpu_assisted_update, "is_gpu", lambda device: False)
    assert_same(helped, train(ODD_LAYERS, Loop(), options), 0)
    assert len(assisted) == count > 0 and any(part.start for part in assisted)


def layers(width):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(6)))


def take_step(model, optimizer):
    model(torch.ones(2, model[0].in_features, device=device())).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.gpu
@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_slices_of_full_size_give_the_bits_of_state_on_the_device(monkeypatch, moments):
    taken, step, results = [], gpu_assisted_update._step_in_buffer, []
    monkeypatch.setattr(
        gpu_assisted_update, "_step_in_buffer", lambda *a: (taken.append(a[-1]), step(*a))
    )
    for plan in ("device-resident", "host-streamed", "host-resident"):
        model = layers(5000)
        _, optimizer = prepare(
            model, adamw(model), precision="bf16", moments=moments, **PLANS[plan]
        )
        for _ in range(6):
            take_step(model, optimizer)
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)
    assert taken


def test_its_buffers_keep_to_the_budget_and_its_threads_go_with_the_model(assisted):
    model, budget = layers(32), 8 * 33 * 32 * 4
    before = set(threading.enumerate())
    # On a GPU a budget would include activations.
    options = {} if torch.cuda.is_available() else {"device_memory": budget}
    _, optimizer = prepare(model, adamw(model), chunk_size=33 * 32 * 4, **STREAMED, **options)
    for _ in range(3):
        take_step(model, optimizer)
    optimizer.state_dict()
    assert assisted and overbrim.stats(model).device_bytes == 0
    assert overbrim.stats(model).peak_device_bytes <= options.get("device_memory", 2 * budget)
    ours = [t for t in set(threading.enumerate()) - before if t.name == "overbrim-gpu-update"]
    del model, optimizer, _
    gc.collect()
    for thread in ours:
        thread.join(10)
    assert ours and not any(thread.is_alive() for thread in ours)


def test_the_host_finishes_what_is_left_when_the_room_is_wanted_back(assisted):
    pair = Pair(STREAMED | {"chunk_size": 3000}, adamw, ODD_LAYERS.build)
    for pause in itertools.islice(itertools.cycle((0, 0.001, 0.003)), 6):
        pair.backward()
        pair.both(lambda _, optimizer: (optimizer.step(), optimizer.zero_grad()))
        time.sleep(pause)
        assert engine_of(pair.ours, "").grad_reducer.gpu_assist.close()
    pair.both(lambda model, _: model.state_dict())


def test_a_failure_on_the_device_reaches_the_caller(assisted, monkeypatch):
    def fail(*_):
        raise RuntimeError("pretend")

    monkeypatch.setattr(gpu_assisted_update, "_step_in_buffer", fail)
    model = layers(32)
    _, optimizer = prepare(model, adamw(model), **STREAMED)
    with pytest.raises(RuntimeError, match="pretend"):
        for _ in range(20):
            take_step(model, optimizer)


def test_memory_that_cannot_be_pinned_is_left_to_the_host(assisted, monkeypatch):
    monkeypatch.setattr(PinnedPool, "pin_in_place", lambda *_: False)
    check(ODD_LAYERS, STREAMED | {"chunk_size": 3000})
    assert not assisted


@pytest.mark.gpu
def test_a_refusal_to_pin_leaves_the_gpu_usable():
    pins = PinnedPool(torch.zeros(1, device="cuda").device, TotalLedger())
    buffer = host.host_zeros(1 << 22, torch.uint8)
    torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)
    assert not pins.pin_in_place(buffer, pins)  # CUDA refuses to register a range twice.
    assert torch.ones(3, device="cuda").sum() == 3
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
    assert (
        pins.pin_in_place(buffer.fill_(7)[5:9], pins) and buffer.is_pinned() and buffer.min() == 7
    )
    pins.unpin(pins)
    assert not buffer.is_pinned()
