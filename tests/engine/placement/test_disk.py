"""The disk tier: its results, its budgets, and what happens when it fails."""

import errno
import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

import overbrim
from overbrim.chunks.shard import Shard
from overbrim.memory.diskfile import DiskFile
from overbrim.optim import stock
from tests.checkpoints.runs import Run, assert_identical
from tests.engine.test_loop import Pair, clip
from tests.support import awkward_cases, training, training_cases
from tests.support.disks import file_size_limit, open_files, small_disk
from tests.support.models import language_loss, llama
from tests.support.training import (
    ALL_ON_DISK,
    STATE_ON_DISK,
    Loop,
    adamw,
    assert_same,
    check,
    on_ranks,
    place,
    prepare,
    train,
)

pytestmark = pytest.mark.any_device
CASES = {case.name: case for case in (*training_cases.CASES, *awkward_cases.CASES)}
ROOT = Path(__file__).parents[3]


def wide_llama():
    return llama(hidden_size=96, intermediate_size=200, num_hidden_layers=4)


LLAMA = training_cases.Case("llama", "", wide_llama, language_loss)
NUMEL = sum(param.numel() for param in wide_llama().parameters())


@pytest.mark.parametrize("name", CASES)
def test_case_matches_plain_pytorch(name):
    assert check(CASES[name], ALL_ON_DISK | {"chunk_size": 700}, Loop(steps=3)).stats.disk_bytes


def check_cases(*names):
    for name in names:
        check(CASES[name], ALL_ON_DISK | {"chunk_size": 700}, Loop(steps=2))


def test_ranks_that_differ_or_edit_weights_match_plain_pytorch(ranks):
    ranks(3).run(check_cases, "inplace_weight", "rank_experts", "frozen_adapter")


def check_quarter(precision, moments, itemsize):
    """The host has room for a quarter of the state, and the device for less."""
    state_bytes = NUMEL * itemsize // place()[1]
    budgets = {"host_memory": state_bytes // 4, "device_memory": NUMEL * itemsize // 8}
    options = {"precision": precision, "moments": moments, "chunk_size": 80_000}
    loop = Loop(steps=3)
    spilled = train(LLAMA, loop, options | budgets | {"disk_dir": ALL_ON_DISK["disk_dir"]})
    assert_same(spilled, train(LLAMA, loop, options), tolerance=0)
    assert spilled.stats.host_bytes <= budgets["host_memory"]
    assert spilled.stats.peak_device_bytes <= budgets["device_memory"]
    assert state_bytes / 2 < spilled.stats.disk_bytes < state_bytes
    if (precision, moments) == ("fp32", "fp32"):
        assert_same(spilled, train(LLAMA, loop))


@pytest.mark.parametrize(
    ("count", "precision", "moments", "itemsize"),
    [
        (1, "fp32", "fp32", 16),
        (1, "bf16", "fp32", 14),
        (1, "bf16", "int8", 8),
        (2, "fp32", "fp32", 16),
    ],
)
def test_four_times_the_host_equals_the_run_in_memory(ranks, count, precision, moments, itemsize):
    on_ranks(ranks, count, check_quarter, precision, moments, itemsize)


@pytest.mark.parametrize("slow", ["preadv", "pwritev"])
@pytest.mark.parametrize("late", [False, True], ids=["as-users-have-it", "late-streams"])
def test_a_slow_disk_changes_nothing(monkeypatch, slow, late):
    if not late:
        monkeypatch.setattr(training, "late_transfers", nullcontext)
    call, delays = getattr(os, slow), itertools.cycle([0, 0.004, 0, 0, 0.001])
    options = {"chunk_size": 300, "device_memory": 9000}
    with mock.patch.object(os, slow, lambda *a: (time.sleep(next(delays)), call(*a))[1]):
        for plan in (ALL_ON_DISK, STATE_ON_DISK, ALL_ON_DISK | {"weights": "resident"}):
            check(CASES["step_branch"], plan | options, Loop(steps=3))


def test_other_optimizers_count_a_step_once_over_all_blocks(monkeypatch):
    monkeypatch.setattr(stock, "_DISK_BLOCK_NUMEL", 50)
    for kind in (torch.optim.NAdam, torch.optim.Adagrad):
        loop = Loop(steps=3, optimizer=lambda model, kind=kind: kind(model.parameters(), eps=1e-4))
        check(CASES["plain"], ALL_ON_DISK, loop)


def test_only_what_must_goes_to_disk(tmp_path):
    def stats(**options):
        model = wide_llama()
        prepare(model, adamw(model), disk_dir=tmp_path, **options)
        return overbrim.stats(model)

    assert stats().disk_bytes == stats().host_bytes == stats(state="host").disk_bytes == 0
    moments_only = stats(state="disk")
    assert moments_only.disk_bytes == pytest.approx(8 * NUMEL, rel=0.01)
    assert stats(state="disk", host_memory="40KiB").disk_bytes == 2 * moments_only.disk_bytes


def test_frozen_weights_spill_too(tmp_path):
    torch.manual_seed(0)
    model = wide_llama().to(training_cases.device()).eval()
    ids = torch.tensor([[3, 4, 5]], device=training_cases.device())
    expected = model.generate(ids, max_new_tokens=4, do_sample=False)
    with torch.inference_mode():
        prepare(model, disk_dir=tmp_path, host_memory=NUMEL // 2, device_memory=NUMEL)
        assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False), expected)
    assert overbrim.stats(model).disk_bytes > 2 * NUMEL


def check_resume(folder, precision):
    options = {"precision": precision, "chunk_size": 300}
    if precision == "fp16" and torch.cuda.is_available():  # torch's update rounds by device.
        options["state"] = "host"
    whole = Run(options, noisy=True)
    losses = whole.train(6)
    run = Run(options | ALL_ON_DISK, noisy=True)
    for number, plan in enumerate((STATE_ON_DISK, {}, ALL_ON_DISK)):
        assert run.train(2) == losses[2 * number : 2 * number + 2]
        pending = run.save(folder, wait=bool(number))
        assert pending is None or pending.result() is None
        run = Run(options | plan, seed=5, noisy=True).load(folder)
    assert_identical(run.state(), whole.state())


@pytest.mark.parametrize(("count", "precision"), [(1, "bf16"), (1, "fp16"), (2, "fp32")])
@pytest.mark.filterwarnings("ignore:The gradient of")
def test_checkpoints_pass_between_disk_and_memory(ranks, tmp_path, count, precision):
    on_ranks(ranks, count, check_resume, tmp_path / "saved", precision)


@contextmanager
def failing(call, number, after):
    real, calls = getattr(os, call), itertools.count()

    def once(descriptor, *arguments):
        if "(deleted)" in os.readlink(f"/proc/self/fd/{descriptor}") and next(calls) == after:
            raise OSError(number, os.strerror(number))
        return real(descriptor, *arguments)

    with mock.patch.object(os, call, once):
        yield


@pytest.mark.parametrize("plan", [ALL_ON_DISK, STATE_ON_DISK], ids=["all", "state"])
@pytest.mark.parametrize(
    ("call", "number", "words"),
    [("pwritev", errno.ENOSPC, "Free some space"), ("preadv", errno.EIO, "Check that disk")],
)
def test_one_failure_at_any_moment_stops_the_run_and_spares_the_checkpoint(
    tmp_path, plan, call, number, words
):
    options = plan | {"chunk_size": 300}
    run = Run(options)
    run.train(1)
    run.save(tmp_path / "saved")
    expected = run.state()
    for after in (0, 3, 7, 12, 19):
        with failing(call, number, after), pytest.raises(overbrim.DiskError, match=words):
            run.train(4)
        for later in (lambda run: run.save(tmp_path / "saved"), lambda run: run.train(2)):
            with pytest.raises(overbrim.DiskError, match="resume from the last"):
                later(run)
        run = Run(options, seed=5).load(tmp_path / "saved")
        assert_identical(run.state(), expected)


@pytest.mark.parametrize("cause", ["a failed write", "state that nobody planned for"])
def test_a_step_that_was_left_half_done_cannot_be_saved(tmp_path, cause):
    planned = cause == "a failed write"
    run = Run(
        STATE_ON_DISK, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9 * planned)
    )
    run.optimizer.param_groups[0]["momentum"] = 0.9
    trouble = failing("pwritev", errno.EIO, 1) if planned else file_size_limit(1)
    with trouble, pytest.raises(overbrim.DiskError):
        run.train(1)
    for read in (run.model.state_dict, lambda: overbrim.save(tmp_path / "saved", run.model)):
        with pytest.raises(overbrim.DiskError, match="half done"):
            read()


@pytest.mark.parametrize("plan", [ALL_ON_DISK, STATE_ON_DISK], ids=["all", "state"])
@pytest.mark.parametrize("call", ["preadv", "pwritev"])
def test_dropping_a_failed_model_frees_its_file(tmp_path, plan, call):
    def fail():
        run = Run(plan | {"disk_dir": tmp_path})
        with failing(call, errno.EIO, 2), suppress(overbrim.DiskError):
            run.train(3)
        return run.step

    assert fail() < 3
    deadline = time.monotonic() + 20
    while open_files(tmp_path) and time.monotonic() < deadline:
        gc.collect()
    assert not open_files(tmp_path)


def test_a_norm_that_ran_out_of_memory_on_the_way_to_disk_is_taken_later():
    pair = Pair(ALL_ON_DISK)
    with mock.patch.object(Shard, "record_norms", side_effect=torch.OutOfMemoryError("pretend")):
        pair.backward()
        pair.optimizer.state_dict()  # Waits for the transfers.
    pair.both(clip(0.05))
    pair.step()


def check_full_at_prepare(folder):
    model = wide_llama()
    optimizer, ids = adamw(model), torch.tensor([[3, 4]])
    before, last = model(ids).logits, place()[0] == place()[1] - 1
    # Around the claim alone, since NCCL makes files too.
    limited = file_size_limit(100_000 if last else None)(DiskFile.reserve)
    with (
        mock.patch.object(DiskFile, "reserve", limited),
        pytest.raises(overbrim.DiskError, match=r"Cannot reserve .* Free some space"),
    ):
        prepare(model, optimizer, state="disk", disk_dir=folder)
    assert torch.equal(model(ids).logits, before) and type(optimizer) is torch.optim.AdamW


@pytest.mark.parametrize("count", [1, 2])
def test_a_full_disk_is_refused_on_every_rank_before_anything_changes(ranks, tmp_path, count):
    on_ranks(ranks, count, check_full_at_prepare, tmp_path)


def test_space_is_claimed_at_prepare_and_given_back(tmp_path):
    with small_disk(tmp_path, "4m"), pytest.warns(UserWarning, match="lives in memory"):
        model = wide_llama()
        with pytest.raises(overbrim.DoesNotFit, match=r"on disk and has 3\.80 MiB"):
            prepare(model, adamw(model), state="disk", disk_dir=tmp_path, host_memory="40KiB")
        run = Run({"state": "disk", "disk_dir": tmp_path})
        with (
            open(tmp_path / "hog", "wb", buffering=0) as hog,
            pytest.raises(OSError, match="space"),
        ):
            while hog.write(bytes(4096)):
                pass
        assert run.train(3) == Run({}).train(3)
        run.state()
        del run
        gc.collect()
        assert not open_files(tmp_path)


def spilling(what, folder):
    command = [sys.executable, "-m", "tests.engine.placement.spilling", what, str(folder)]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_an_end_in_mid_update_leaves_nothing(tmp_path, how):
    other = DiskFile(tmp_path, None)
    with spilling("slow_update", tmp_path) as program:
        try:
            assert program.stdout.readline() == "updating\n"
            files = [*open_files(tmp_path, program.pid), *open_files(other.folder)]
            assert len({path.stat().st_ino for path in files}) == 2
            program.send_signal(how)
            assert program.wait(30) == -how
        finally:
            program.kill()
    assert not any(tmp_path.iterdir())


def test_resident_memory_keeps_to_the_budgets(tmp_path):
    output, errors = spilling("memory", tmp_path).communicate()
    assert output, errors
    found = json.loads(output)
    assert found["state"] >= 4 * found["host_memory"]
    # On a CPU the device tier is memory too. One layer's gradient is autograd's, not ours.
    assert found["growth"] <= found["host_memory"] + found["device_memory"] + (4 << 20)
