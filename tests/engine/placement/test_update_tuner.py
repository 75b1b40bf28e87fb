"""Prefetching and corrected rates, on a pretend GPU that can run out of memory."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from overbrim.engine.placement import update_tuner
from overbrim.engine.preparation.api import engine_of
from overbrim.optim import update_schedule
from overbrim.optim.update_schedule import UpdateSchedule
from overbrim.planner.update import Deferral
from tests.engine.placement.test_replanning import STATE_BYTES, WIDTH, network, prepared_within
from tests.support.metered import on_cpu
from tests.support.training import adamw

pytestmark = on_cpu


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(update_schedule, "is_gpu", lambda _: True)
    monkeypatch.setattr(update_schedule, "_LEAST_NUMEL", 1)


def widen(x, copies):
    """Like a vision tower that is checkpointed, it has its peak at the end of backward."""
    return x.repeat(1, copies).tanh().sin().view(len(x), copies, WIDTH).mean(1)


def train(model, optimizer, steps, before_step=lambda: None, copies=0):
    for step in range(steps):
        for micro_batch in range(2):
            x = torch.linspace(-1, step + micro_batch, 128 * WIDTH).view(128, WIDTH)
            if copies:
                x = checkpoint(widen, x.requires_grad_(), copies, use_reentrant=False)
            model(x).square().mean().backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("own_share", "copies"), [(0, 0), (0.4, 0), (0, 18)])
def test_prefetching_leaves_the_peak_and_the_programs_own_memory_alone(
    monkeypatch, own_share, copies
):
    def run(deferral):
        monkeypatch.setattr(update_tuner, "plan_deferral", lambda *_: deferral)
        options, seen = {"weights": "resident", "state": "host", "chunk_size": 1 << 15}, []
        with prepared_within(1.4, **options) as (model, optimizer, allocator), allocator:
            prefetch = engine_of(model, "").update_schedule.prefetch

            def before_step():
                seen.append(prefetch.nbytes)
                torch.empty(int(own_share * STATE_BYTES), dtype=torch.uint8)

            train(model, optimizer, 2, before_step, copies)
            allocator.highest = 0
            for _ in range(3):
                for chunk in engine_of(model, "").chunks:  # Only an idle shard is prefetched.
                    chunk.shard.wait_for_update()
                train(model, optimizer, 1, before_step, copies)
            assert not allocator.failures
            return allocator.highest, seen[-1]

    without, (peak, prefetched) = run(Deferral()), run(Deferral(on_gpu=0.01, prefetch_bytes=1e12))
    assert without[1] == 0 and (prefetched or copies)
    assert peak <= 1.01 * without[0]


def test_a_slow_host_that_steps_show_changes_the_plan_and_no_weight():
    plain = network()
    train(plain, adamw(plain), 6)
    with (
        mock.patch.object(
            UpdateSchedule, "take_rates", side_effect=[(1e5, None)] * 2 + [(1e5, 1e5)] * 4
        ),
        prepared_within(1.3) as (model, optimizer, allocator),
        allocator,
    ):
        replanner, on_host = engine_of(model, "").replanner, []
        train(
            model, optimizer, 6, lambda: on_host.append(engine_of(model, "").host_ledger.used_bytes)
        )
        assert replanner._tuner.rates.host_update_bytes_per_second < 2e5
        assert on_host[-1] < on_host[1] == on_host[2]
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)
