import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import overbrim
from overbrim.checkpoints import writer
from overbrim.engine.preparation.api import engine_of
from tests.checkpoints.runs import CLEAN, Run, assert_identical, listing, tiny_blocks
from tests.support.disks import file_size_limit
from tests.support.training import STREAMED, on_ranks, place


@contextmanager
def held_back():
    """Keep the background thread from writing until the block ends."""
    go, finish = threading.Event(), writer.Writer.finish
    with mock.patch.object(writer.Writer, "finish", lambda self: go.wait() and finish(self)):
        try:
            yield
        finally:
            go.set()


@tiny_blocks()
def train_during_save(path, room_bytes):
    run = Run(STREAMED, noisy=True)
    run.train(2)
    expected, ledger = run.state(), engine_of(run.model, "").host_ledger
    resting_bytes = ledger.used_bytes
    ledger.budget_bytes = resting_bytes + room_bytes
    with held_back():
        pending = run.save(path, wait=False)
        borrowed_bytes = overbrim.stats(run.model).host_bytes - resting_bytes
        losses = run.train(2)
        assert not pending.done() and not path.exists()
        with pytest.raises(TimeoutError):
            pending.result(timeout=0.01)
    assert pending.result() is None and pending.wait() is None and pending.done()
    assert ledger.used_bytes == resting_bytes and ledger.peak_bytes <= ledger.budget_bytes
    assert_identical(run.load(path).state(), expected)
    assert run.train(2) == losses
    return borrowed_bytes


@pytest.mark.any_device
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("room_bytes", [0, 12_000, 10**6])
def test_training_does_not_change_what_is_written(ranks, tmp_path, count, room_bytes):
    for borrowed in on_ranks(ranks, count, train_during_save, tmp_path / "c", room_bytes):
        assert borrowed <= room_bytes and bool(borrowed) == bool(room_bytes)
    assert listing(tmp_path) == ["c"] and listing(tmp_path / "c") == CLEAN


@tiny_blocks()
def edit_during_save(path):
    run = Run(STREAMED)
    run.train(2)
    expected, ledger = run.state(), engine_of(run.model, "").host_ledger
    ledger.budget_bytes = ledger.used_bytes + 5000
    with held_back():
        run.save(path, wait=False)
        for param in run.model.parameters():
            param.data.clamp_(-0.1, 0.1)
        run.train(1)
    assert_identical(run.load(path).state(), expected)


def test_a_snapshot_leaves_room_to_edit_weights(ranks, tmp_path):
    ranks(2).run(edit_during_save, tmp_path)


def never_wait(path):
    run = Run({})
    for _ in range(4):
        run.train(1)
        run.save(path, wait=False)
    assert_identical(Run({}, seed=1).load(path).state(), run.state())


@pytest.mark.parametrize("count", [1, 2])
def test_later_calls_wait(ranks, tmp_path, count):
    on_ranks(ranks, count, never_wait, tmp_path)
    assert listing(tmp_path) == CLEAN


def fail_in_background(path, failing_rank):
    run = Run({})
    run.save(path)
    run.train(1)
    resting_bytes = overbrim.stats(run.model).host_bytes
    with file_size_limit(0 if place()[0] == failing_rank else None):
        with pytest.raises(overbrim.CheckpointError, match=r"too large|disk is full"):
            run.save(path, wait=False).result()
        run.save(path, wait=False)
        with pytest.raises(overbrim.CheckpointError, match="earlier background save"):
            run.load(path)
    assert overbrim.stats(run.model).host_bytes == resting_bytes
    return run.load(path).step


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_an_error_reaches_every_rank_or_the_next_call(ranks, tmp_path, failing_rank):
    assert ranks(2).run(fail_in_background, tmp_path, failing_rank) == [0, 0]
    assert listing(tmp_path) == CLEAN


def outwait_a_silent_rank(path):
    run = Run({"timeout": 1})
    with held_back() if place()[0] else nullcontext():
        pending = run.save(path, wait=False)
        if place()[0] == 0:
            with pytest.raises(overbrim.RankFailure, match="gave up on rank 1"):
                pending.result()
        torch.distributed.barrier()
    with pytest.raises(overbrim.OverbrimError):
        pending.result()


def test_a_silent_rank_ends_in_a_time_out(ranks, tmp_path):
    ranks(2).run(outwait_a_silent_rank, tmp_path / "c")
    assert listing(tmp_path) == []


LAST_WORDS = """
import resource, sys, threading, torch, overbrim
from overbrim.checkpoints.writer import Writer

finish = Writer.finish
Writer.finish = lambda self: threading.main_thread().join() or finish(self)
model, _ = overbrim.prepare(torch.nn.Linear(3, 3))
if sys.argv[2] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
overbrim.save(sys.argv[1], model, extra="last", wait=False)
"""


@pytest.mark.parametrize("disk", ["roomy", "full"])
def test_exit_waits_and_reports_a_failure(tmp_path, disk):
    command = [sys.executable, "-c", LAST_WORDS, tmp_path, disk]
    ended = subprocess.run(command, capture_output=True, text=True)
    if disk == "full":
        assert ended.returncode == 1 and "File too large" in ended.stderr
        assert listing(tmp_path) == []
    else:
        assert ended.returncode == 0, ended.stderr
        assert overbrim.load(tmp_path, overbrim.prepare(torch.nn.Linear(3, 3))[0]) == "last"
