import gc
import os
from contextlib import suppress

import pytest
import torch

from tests.support.command import command  # noqa: F401
from tests.support.ranks import Ranks, collect_and_freeze, collect_less_often


def pytest_configure(config):
    config.option.loadscopereorder = False  # Or files of one long test would come last, alone.
    collect_less_often()
    # On few cores, a gloo thread that wakes would take the core of the one whose lock it spins on.
    # Batch threads wait their turn, which halves the time of the tests on several ranks.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # The models are tiny and other tests have the other cores, so more threads would only spin.
    if hasattr(config, "workerinput"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports make millions of objects, and hardly any garbage.
    try:
        return (yield)
    finally:
        gc.enable()
        collect_and_freeze()  # Or each full collection would walk torch and transformers again.


def pytest_runtest_logfinish():
    if not torch.cuda.is_available():  # What a fixture drops later would keep the GPU's memory.
        collect_and_freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports what is never freed as a leak.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if torch.cuda.is_available():
            if item.get_closest_marker("any_device"):
                item.add_marker(pytest.mark.gpu)
        elif item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def ranks():
    """``ranks(n).run(fn, *args)`` calls ``fn`` on n long-lived ranks and returns their results."""
    pools = {}

    def pool(count):
        if count not in pools or not pools[count].alive:
            pools[count] = Ranks(count)
        return pools[count]

    yield pool
    for each in pools.values():
        each.close()
