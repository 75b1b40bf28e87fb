"""A pretend machine whose GPU and host share one memory, as a DGX Spark's do."""

import importlib
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import overbrim
from overbrim.config import parse_size
from overbrim.engine import HOST_SHARE, engine_of
from overbrim.forecast import machine
from overbrim.memory.runtime import runtime_for
from overbrim.planner.activation_profile import Mode
from overbrim.planner.rates import Rates
from overbrim.platform import gpu_models, resources
from tests.engine.placement.test_replanning import STATE_BYTES, WIDTH, network
from tests.support.metered import on_cpu, small_gpu
from tests.support.training import STATE_ON_DISK, adamw, place

pytestmark = on_cpu
GIB = 1 << 30
doctor = importlib.import_module("overbrim.cli.doctor")  # The package hides it with the command.


@contextmanager
def one_memory(share):
    """Yield the allocator of a rank with this share of the network's state, on GPU and host alike.

    The machine has that for each rank. A built network's weights are in it too.
    """
    capacity = int(share * STATE_BYTES)

    def free_bytes():
        on_host = runtime_for(torch.device("cpu")).on_host.used_bytes
        return capacity - allocator.current - on_host

    with (
        small_gpu(capacity) as allocator,
        mock.patch.multiple(
            resources,
            shares_host_memory=lambda where: True,
            memory_limits=lambda: {"machine": place()[1] * (free_bytes() - STATE_BYTES // 4)},
        ),
    ):
        yield allocator


def prepared(**options):
    model = network()
    return overbrim.prepare(model, adamw(model), overbrim.Config(timeout=60, **options))


def budgets(model):
    engine = engine_of(model, "")
    return engine.migrator.budget_bytes, engine.host_ledger.budget_bytes


def train(share, rows, **options):
    """Compare with plain PyTorch, check the memory, and return the stats and the blocks' modes."""

    def steps(model, optimizer, counting):
        for height in rows:  # All ranks have the same batch.
            batch = torch.randn(height, WIDTH, generator=torch.Generator().manual_seed(height))
            with counting:
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    steps(plain := network(), adamw(plain), nullcontext())
    with one_memory(share) as allocator:
        model, optimizer = prepared(**options)
        steps(model, optimizer, allocator)
        on_host = runtime_for(torch.device("cpu")).on_host.peak_bytes
        assert max(sum(budgets(model)), allocator.highest + on_host) <= allocator.capacity
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)
        return overbrim.stats(model), engine_of(model, "").replanner.block_modes()


def test_a_batch_that_grows_is_recomputed():
    stats, modes = train(2, [2, 256])
    assert Mode.RECOMPUTE in modes and stats.host_bytes <= 2 * STATE_BYTES / 64


def test_ranks_split_the_memory(ranks):
    assert not any(stats.host_parameters for stats, _ in ranks(2).run(train, 1.75, [2]))


def test_state_that_overflows_goes_to_disk():
    stats, _ = train(0.9, [2], disk_dir=STATE_ON_DISK["disk_dir"])
    assert stats.disk_bytes > 0


def test_state_that_would_fit_two_such_memories_is_refused():
    with one_memory(0.9), pytest.raises(overbrim.DoesNotFit) as caught:
        prepared()
    message = str(caught.value)
    assert "share one memory" in message and "set disk_dir" in message
    assert "raise host_memory" not in message and "raise device_memory" not in message


@pytest.mark.parametrize("options", [{"state": "host"}, {"device_memory": STATE_BYTES // 2}])
def test_a_choice_of_the_host_takes_from_the_device(options):
    assert train(2, [2], **options)[0].host_parameters


def test_stated_budgets_must_fit_together():
    with one_memory(2), pytest.raises(overbrim.InvalidInput, match="share one memory"):
        prepared(device_memory=STATE_BYTES * 3 // 2, host_memory=STATE_BYTES)


def test_a_later_models_host_memory_comes_out_of_every_budget():
    with one_memory(4.25) as allocator:
        first, second = prepared(), prepared(state="host")
        device_bytes, host_bytes = map(max, budgets(first[0]), budgets(second[0]))
        assert host_bytes > STATE_BYTES and device_bytes + host_bytes <= allocator.capacity
        third = prepared()
        with pytest.raises(overbrim.DoesNotFit, match="share one memory"):
            prepared()
        assert not overbrim.stats(third[0]).host_parameters


def test_budgets_of_other_sizes_count_whole():
    with one_memory(4):
        first = prepared(device_memory=3 * STATE_BYTES)
        with pytest.raises(overbrim.InvalidInput, match="share one memory"):
            prepared(device_memory=2 * STATE_BYTES)
        assert budgets(first[0])[0] == 3 * STATE_BYTES


def test_a_model_leaves_the_device_if_memory_is_free_for_the_copy():
    with one_memory(4):
        model, _ = prepared()
        engine_of(model, "").room.park()  # As model.to("cpu") does on a GPU.
        assert overbrim.stats(model).host_bytes >= STATE_BYTES


def test_long_gradient_sums_are_planned_on_the_device():
    with one_memory(3) as allocator:
        model, optimizer = prepared(precision="bf16", chunk_size="1MiB")
        for number in range(17):
            with nullcontext() if number else allocator:  # Counting is slow.
                model(torch.randn(2, WIDTH)).float().square().mean().backward()
        optimizer.step()
        assert engine_of(model, "").replanner.block_modes() == [Mode.KEEP] * 12


@pytest.fixture
def spark(monkeypatch):
    """CUDA's view of a DGX Spark with 100 GiB available, 60 of it in the page cache."""
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "NVIDIA GB10",
        "get_device_properties": SimpleNamespace(is_integrated=1),
        "mem_get_info": (40 * GIB, 120 * GIB),
        "get_per_process_memory_fraction": 1.0,
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    patches = {name: mock.Mock(return_value=value) for name, value in answers.items()}
    monkeypatch.setattr(resources, "memory_limits", lambda: {"machine": 100 * GIB})
    monkeypatch.setattr(gpu_models, "model_at", lambda where: gpu_models.H100)
    monkeypatch.setattr(machine, "measure_rates", lambda where: Rates())
    return mock.patch.multiple(torch.cuda, **patches)


def test_a_forecast_and_the_doctor_split_the_available_memory(spark, monkeypatch):
    def forecast(layers):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(layers)))
        return overbrim.plan(model, adamw(model))

    monkeypatch.setattr("overbrim.forecast.predict.find_machine", spark(machine.find_machine))
    fitting = forecast(16)  # 56 GiB of state
    found = fitting.device_budget_bytes, fitting.host_budget_bytes
    assert sum(found) == int(100 * GIB * HOST_SHARE) and not fitting.host_parameters
    assert "share one memory" in str(fitting)
    with pytest.raises(overbrim.DoesNotFit, match="offloading frees none"):
        forecast(32)

    monkeypatch.setattr(doctor, "host_update_bytes_per_second", lambda: 1e9)
    with spark:
        rows = dict(doctor._host()) | dict(doctor._gpu_memory(torch.device("cuda", 0), 120 * GIB))
    shown = [rows[name].partition(" by")[0] for name in ("device_memory", "host_memory")]
    assert [parse_size(size, "") for size in shown] == pytest.approx(found, rel=0.01)
    assert "shared with the host" in rows["memory"]
