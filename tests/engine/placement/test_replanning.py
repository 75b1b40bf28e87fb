"""The tracer and the moves between plans, on a pretend GPU that can run out of memory."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

import overbrim
from overbrim.engine.placement.migration import Migrator
from overbrim.engine.preparation.api import engine_of
from overbrim.optim.adam import FusedAdamUpdater
from overbrim.placement import Placement, Plan, Tier
from overbrim.platform.torch_private import internals
from tests.engine.test_loop import Pair
from tests.support.metered import on_cpu, small_gpu
from tests.support.models import gpt2
from tests.support.training import (
    PLANS,
    STATE_ON_DISK,
    Loop,
    adamw,
    assert_same,
    on_ranks,
    place,
    train,
)
from tests.support.training_cases import CASES, Case

CASES = {case.name: case for case in CASES}
WIDTH = 48
BUFFERS = {"window_bytes": 600, "transit_bytes": 600, "scratch_bytes": 4096}
STREAMING = [Placement(tier, False, all_on_disk=tier is Tier.DISK) for tier in Tier]
FROZEN = [*STREAMING, Placement(Tier.DEVICE, True)]
TRAINED = [*FROZEN, Placement(Tier.HOST, True), Placement(Tier.DISK, False)]
TRAINED += [Placement(Tier.DISK, True, all_on_disk) for all_on_disk in (False, True)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh().square())


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(12)))


STATE_BYTES = 4 * sum(param.nbytes for param in network().parameters())


@contextmanager
def prepared_within(share, **options):
    """Yield the network and its optimizer, on a GPU of this share of its state."""
    model, capacity = network(), int(share * STATE_BYTES)
    with small_gpu(capacity) as allocator:
        config = overbrim.Config(device_memory=capacity, timeout=60, **options)
        yield *overbrim.prepare(model, adamw(model), config), allocator


def train_within(share, rows, **options):
    """Train on batches of the given heights; return the state's device bytes after each."""
    rank, count = place()
    plain, history = network(), []
    plain_optimizer = adamw(plain)
    with prepared_within(share, **options) as (model, optimizer, allocator):
        for height in rows:
            batches = torch.randn(count, height, WIDTH)
            with allocator:
                model(batches[rank]).square().mean().backward()
            for batch in batches:
                (plain(batch).square().mean() / count).backward()
            for each in (optimizer, plain_optimizer):
                each.step()
                each.zero_grad()
            history.append(overbrim.stats(model))
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)
    return history, allocator.highest / allocator.capacity


@on_cpu
@pytest.mark.parametrize("count", [1, 2])
def test_small_batches_leave_the_device_to_state(ranks, count):
    for history, filled in on_ranks(ranks, count, train_within, 0.6, [2, 2, 2]):
        assert history[1].host_bytes == history[2].host_bytes > 0
        assert filled > 0.8


@on_cpu
@pytest.mark.parametrize(("count", "share"), [(1, 0.5), (1, 0.8), (1, 1.2), (2, 0.6)])
def test_growing_batch_makes_room(ranks, count, share):
    rows = [8, 8, 64, 64, 256, 256, 8]
    for history, _ in on_ranks(ranks, count, train_within, share, rows):
        assert history[-1].host_bytes > history[1].host_bytes


@on_cpu
@pytest.mark.parametrize(
    ("count", "share", "host_share"),
    [(1, 0.5, 0.1), (1, 0.5, 0.25), (1, 1.2, 0.05), (2, 0.6, 0.05)],
)
def test_growing_batch_spills_what_the_host_cannot_take(ranks, tmp_path, count, share, host_share):
    options = {"disk_dir": tmp_path, "host_memory": int(host_share * STATE_BYTES)}
    for history, _ in on_ranks(
        ranks, count, train_within, share, [8, 8, 64, 64, 256, 256], **options
    ):
        assert history[-1].disk_bytes > history[1].disk_bytes
        assert max(stats.host_bytes for stats in history) <= options["host_memory"]


def first_step_within(share, heights, **options):
    """Accumulate over these heights, and return the state's host bytes before and after each."""
    rank, count = place()
    plain, history = network(), []
    with prepared_within(share, **options) as (model, optimizer, allocator):
        history.append(overbrim.stats(model).host_bytes)
        for height in heights:
            batches = torch.randn(count, height, WIDTH)
            with allocator:
                model(batches[rank]).square().mean().backward()
            for batch in batches:
                (plain(batch).square().mean() / count).backward()
            history.append(overbrim.stats(model).host_bytes)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.clone(), theirs.grad, rtol=1e-5, atol=1e-6)
        optimizer.step()
    return history


@on_cpu
@pytest.mark.parametrize(
    ("count", "share", "height", "word"),
    [
        (1, 0.6, 256, "auto"),
        (1, 0.85, 256, "auto"),
        (1, 0.55, 256, "recompute"),
        (1, 0.6, 256, "offload"),
        (1, 0.85, 64, "keep"),
        (2, 0.6, 256, "auto"),
    ],
)
@pytest.mark.parametrize("before", [[], [2]], ids=["at_once", "after_a_small_one"])
def test_a_large_first_batch_gets_room(ranks, count, share, height, word, before):
    heights = [*before, height]
    for history in on_ranks(ranks, count, first_step_within, share, heights, activations=word):
        assert history[0] == history[-2] < history[-1]


@on_cpu
@pytest.mark.parametrize("word", ["auto", "keep"])
def test_the_order_of_uneven_micro_batches_changes_no_plan(word):
    def planned(heights):
        with prepared_within(1.1, activations=word) as (model, optimizer, allocator):
            for _ in range(2):
                for height in heights:
                    with allocator:
                        model(torch.ones(height, WIDTH)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return overbrim.stats(model).host_bytes

    assert planned([100, 2]) == planned([2, 100]) > planned([2, 2])


def moves_with_uneven_ranks():
    heights = [[256, 2, 2, 256, 2, 256], [2, 2, 128, 2, 128, 2]][place()[0]]
    moved = []
    with (
        mock.patch.object(Migrator, "migrate", autospec=True, side_effect=Migrator.migrate) as spy,
        prepared_within(0.7) as (model, optimizer, allocator),
    ):
        for height in heights:
            with allocator:
                model(torch.ones(height, WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            moved.append(spy.call_count)
    return moved


@on_cpu
def test_growth_on_one_rank_forgets_no_large_batch_of_another(ranks):
    for moved in ranks(2).run(moves_with_uneven_ranks):
        assert moved[2] == moved[-1]


@on_cpu
def test_a_first_batch_gets_room_for_an_unfused_activation():
    model = gpt2(n_embd=64, n_layer=6, vocab_size=128, use_cache=False)
    capacity, ids = 4 << 20, torch.randint(128, (16, 16))
    with small_gpu(capacity) as allocator:
        config = overbrim.Config(device_memory=capacity)
        _, optimizer = overbrim.prepare(model, adamw(model), config)
        before = overbrim.stats(model)
        with allocator:
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    assert overbrim.stats(model).host_bytes > before.host_bytes and not allocator.failures


@on_cpu
def test_kept_activations_displace_state():
    history, _ = train_within(1.1, [2, 2, 100, 100], activations="keep")
    assert history[1].host_bytes == 0 < history[3].host_bytes


@on_cpu
def test_retry_after_running_out_of_memory_gets_more_room():
    model = network()
    with small_gpu(STATE_BYTES) as allocator:
        _, optimizer = overbrim.prepare(model, adamw(model), overbrim.Config())

        def step(spare_bytes):
            optimizer.zero_grad()
            with allocator:
                output = model(torch.ones(2, WIDTH))
                (output.sum() + torch.zeros(spare_bytes // 4).sum()).backward()
            optimizer.step()

        step(0)
        need = allocator.free_bytes() * 5 // 4
        with pytest.raises(torch.OutOfMemoryError):
            step(need)
        step(need)


def check_random_moves(name, precision):
    """Each rank moves its chunks about as it pleases, with gradients half accumulated."""
    case, chance = CASES[name], random.Random(place()[0])

    def loss(model, *arguments):
        engine = overbrim.engine.preparation.api.engine_of(model, "the test")
        movable = [c for c in engine.chunks if c.shard.trainable or engine.mesh.size == 1]
        placements = {c: chance.choice(TRAINED if c.shard.trainable else FROZEN) for c in movable}
        with internals.plain_torch():
            disk = {"disk_bytes": 1, "staging_bytes": 40960}
            plan = Plan(placements=(), device_bytes=0, host_bytes=0, **BUFFERS, **disk)
            assert engine.migrator.migrate(placements, plan)
        return case.loss(model, *arguments)

    options = PLANS["host-streamed"] | {"chunk_size": 64, "precision": precision}
    options["disk_dir"] = STATE_ON_DISK["disk_dir"]
    for make in (adamw, lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)):
        loop = Loop(optimizer=make)
        options["moments"] = "int8" if make is adamw and name == "rank_branch" else "fp32"
        moving = train(Case(name, "", case.build, loss), loop, options)
        assert_same(moving, train(case, loop, options), tolerance=1e-6)


def test_move_between_micro_batches_revives_no_old_gradient():
    pair = Pair(PLANS["device-resident"] | {"chunk_size": 4096})
    pair.backward()
    pair.step()
    pair.both(lambda model, _: model[0](pair.batch(0)).sum().backward())
    engine = pair.optimizer.optimizer_step.engine
    plan = Plan(placements=(), device_bytes=0, host_bytes=0, **BUFFERS)
    with internals.plain_torch():
        assert engine.migrator.migrate(
            dict.fromkeys(engine.chunks, Placement(Tier.HOST, True)), plan
        )
    pair.backward()
    pair.step()


@pytest.mark.any_device
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("name", "precision"),
    [("frozen_adapter", "bf16"), ("inplace_weight", "fp32"), ("rank_branch", "bf16")],
)
def test_moving_chunks_changes_no_result(ranks, count, precision, name):
    on_ranks(ranks, count, check_random_moves, name, precision)


@on_cpu
def test_a_plan_that_fills_the_device_is_not_made_again():
    model, capacity = nn.Sequential(*(nn.Linear(64, 64) for _ in range(200))), 8 << 20
    with (
        small_gpu(capacity) as allocator,
        mock.patch("overbrim.planner.step._MARGIN_BYTES", capacity // 1000),
        mock.patch.object(
            Migrator, "migrate", autospec=True, side_effect=Migrator.migrate
        ) as moves,
    ):
        config = overbrim.Config(device_memory=capacity, chunk_size=65 * 64 * 4, activations="keep")
        _, optimizer = overbrim.prepare(model, adamw(model), config)
        for _ in range(4):
            with allocator:
                model(torch.ones(2, 64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert moves.call_count == 1 and allocator.highest > 0.98 * capacity


@on_cpu
def test_an_allocation_that_the_update_did_without_is_no_failed_batch():
    model, step = network(), FusedAdamUpdater.step

    def refused_once(*arguments):
        allocator.failures += 1
        step(*arguments)

    with (
        small_gpu(STATE_BYTES) as allocator,
        mock.patch.object(FusedAdamUpdater, "step", refused_once),
        mock.patch.object(
            Migrator, "migrate", autospec=True, side_effect=Migrator.migrate
        ) as moves,
    ):
        _, optimizer = overbrim.prepare(model, adamw(model))
        for _ in range(3):
            with allocator:
                model(torch.ones(2, WIDTH)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert moves.call_count == 1


@on_cpu
def test_chunks_that_trade_places_are_never_all_on_the_host():
    with prepared_within(0.9, chunk_size=1 << 16) as (model, _, _):
        engine = engine_of(model, "")
        hosted = [chunk for chunk in engine.chunks if chunk.shard.tier is Tier.HOST]
        staying = [chunk for chunk in engine.chunks if chunk.shard.tier is Tier.DEVICE]
        moves = dict.fromkeys(staying[:4], Placement(Tier.HOST, True))
        moves |= dict.fromkeys(hosted[:4], Placement(Tier.DEVICE, True))
        order = [moves[chunk].tier for chunk in engine.migrator._in_order(moves)]
    assert len(order) == 8 and order[0] is Tier.HOST and Tier.DEVICE in order[:3]
