"""Real processes that die, stall or disagree. Each wait here only guards against a hang."""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.ranks import forking_context, unused_port

PROGRAM = Path(__file__).with_name("program.py")
HANG_SECONDS = 60


def _rank(environment, log, arguments):
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = [str(PROGRAM), *arguments]
    try:
        runpy.run_path(str(PROGRAM), run_name="__main__")
    except (Exception, KeyboardInterrupt) as error:
        # As the interpreter does for an uncaught exception.
        sys.last_value = error
        raise


@pytest.fixture
def launch(tmp_path):
    context, processes = forking_context(), []

    def start(count, *arguments):
        port = unused_port()
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        for rank in range(count):
            log = tmp_path / f"{rank}.log"
            log.touch()
            process = context.Process(
                target=_rank, args=(shared | {"RANK": str(rank)}, log, arguments)
            )
            process.start()
            processes.append((process, log))
        return processes

    yield start
    for process, _ in processes:
        process.kill()


def outcome(rank):
    process, log = rank
    process.join(HANG_SECONDS)
    assert process.exitcode is not None, f"it hangs:\n{log.read_text()}"
    return process.exitcode, log.read_text()


@pytest.mark.parametrize(
    ("fault", "count", "words"),
    [
        ("dies", 2, "waited for rank 1, which died"),
        ("dies", 3, "waited for rank 2, which died"),
        ("freezes", 3, "waited for rank 2, which stalled: it timed out after 4 s"),
        ("sleeps", 2, "timed out after 4 s: rank 0 waited for optimizer.step; rank 1 did not"),
        ("raises", 2, "rank 1, whose program has ended or failed"),
        ("leaves", 2, "rank 0 waited for optimizer.step; rank 1 had ended"),
        ("saves_alone", 2, "rank 1 waited for optimizer.state_dict"),
        ("retries_alone", 2, "zero_grad, and any retry, must happen on every rank"),
        ("never_prepares", 2, "timed out after 4 s in prepare, waiting for rank 1"),
    ],
)
def test_fault_on_one_rank_ends_the_others_with_a_message(launch, fault, count, words):
    for rank in launch(count, fault)[:-1]:
        code, log = outcome(rank)
        assert code == 1 and "RankFailure" in log and words in log, log


def test_a_disk_that_fails_on_one_rank_ends_both(launch):
    (code, log), (own_code, own_log) = map(outcome, launch(2, "disk_fails"))
    assert code == own_code == 1 and "RankFailure" in log, log
    assert "DiskError: Cannot write" in own_log.splitlines()[-1], own_log


def test_zero_grad_on_some_ranks_only_is_an_error(launch):
    outcomes = [outcome(rank) for rank in launch(2, "keeps_gradients")]
    assert [code for code, _ in outcomes] == [1, 1]
    assert "zero_grad" in outcomes[1][1]


def test_rank_that_ends_first_serves_the_others(launch):
    outcomes = [outcome(rank) for rank in launch(2, "lingers")]
    assert [code for code, _ in outcomes] == [0, 0], outcomes
    assert "evaluated True" in outcomes[0][1]


@pytest.mark.parametrize("fault", ["interrupted", "freezes", "slow_disk"])
def test_ctrl_c_ends_a_waiting_rank_long_before_the_time_out(launch, fault):
    waiting, other = launch(2, fault, "", "600")
    deadline = time.monotonic() + HANG_SECONDS
    while "training" not in other[1].read_text() and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.3)
    os.kill(waiting[0].pid, signal.SIGINT)
    code, log = outcome(waiting)
    assert code != 0 and "KeyboardInterrupt" in log, log
