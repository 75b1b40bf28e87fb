"""Ranks that start again on a store that holds their predecessors' keys, as under torchrun."""

import atexit
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import overbrim
from overbrim.compat.distributed.initialize import join_at
from tests.distributed import program
from tests.support.ranks import forking_context

HANG_SECONDS = 60


def _worker(port, rank, attempt, late, by_address):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
    # Only the node whose worker failed counts a restart.
    os.environ.update(TORCHELASTIC_RESTART_COUNT=str(attempt * rank))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")
    time.sleep(0.3 * (rank == late))
    if by_address:
        join_at("127.0.0.1", port, rank, 2, "gloo", None)
    overbrim.prepare(program.network(), None, overbrim.Config(timeout=20))
    dist.all_reduce(total := torch.ones(1))
    assert total == 2
    if attempt == 0 and rank == 0:  # The other has died before its second model.
        with pytest.raises(overbrim.RankFailure, match="waiting for rank 1"):
            overbrim.prepare(program.network(), None, overbrim.Config(timeout=0.2))
    if attempt == 2:
        _check_a_fork_leaves_the_group_alone()
    os._exit(0)


def _check_a_fork_leaves_the_group_alone():
    if (pid := os.fork()) == 0:
        signal.alarm(20)
        atexit._run_exitfuncs()
        os._exit(not dist.is_initialized())
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("by_address", [False, True])
def test_restarted_ranks_find_each_other(by_address):
    store, context = dist.TCPStore("127.0.0.1", 0, is_master=True), forking_context()
    for attempt, late in enumerate([None, 0, 1]):
        workers = [
            context.Process(target=_worker, args=(store.port, rank, attempt, late, by_address))
            for rank in range(2)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(HANG_SECONDS)
            worker.kill()
        assert [worker.exitcode for worker in workers] == [0, 0]
