"""A forked process must not tear down what it inherited."""

import gc
import os
import signal
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import overbrim
from overbrim.memory.host import host_zeros, mapping_of
from overbrim.memory.tiers import Tiers
from overbrim.platform.devices import Device

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def status_in_a_fork(work):
    if (pid := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            work()
            status = 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def check_own_memory_survives(drop):
    """The samples take the addresses that the parent's buffers left free."""
    samples = [np.ones(33 << 20, np.uint8) for _ in range(6)]
    drop()
    assert all(sample[::4096].all() for sample in samples)


def test_a_child_that_drops_a_buffer_keeps_its_own_memory():
    buffers = [host_zeros(40 << 20, torch.uint8) for _ in range(6)]
    mapping = weakref.ref(mapping_of(buffers[0].untyped_storage()))
    assert status_in_a_fork(lambda: check_own_memory_survives(buffers.clear)) == 0
    buffers.clear()
    assert mapping() is None


def fork_beside_a_dropped_model(**settings):
    """Return the child's status, and how often the parent then ran the engine's finalizer."""
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048))
    optimizer = torch.optim.AdamW(model.parameters())
    overbrim.prepare(model, optimizer, overbrim.Config(**settings))
    model(torch.ones(1, 2048, device=model[0].bias.device)).sum().backward()
    optimizer.step()
    trainer = {"model": model, "optimizer": optimizer}
    trainer["self"] = trainer
    gc.collect()
    closed, leave_budgets = [], Tiers.leave_budgets

    def child():
        Device.synchronize = lambda _: os._exit(2)  # CUDA refuses this in a fork.
        check_own_memory_survives(gc.collect)
        assert not closed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tiers, "leave_budgets", lambda self: closed.append(leave_budgets(self)))
        del model, optimizer, trainer
        status = status_in_a_fork(child)
        gc.collect()
    return status, len(closed)


@pytest.mark.any_device
@pytest.mark.parametrize("state", ["host", "device"])
def test_a_child_leaves_a_dropped_model_alone(state):
    assert fork_beside_a_dropped_model(state=state) == (0, 1)


def test_a_child_of_a_rank_leaves_a_dropped_model_alone(ranks):
    assert ranks(2).run(fork_beside_a_dropped_model, state="host") == [(0, 1)] * 2
