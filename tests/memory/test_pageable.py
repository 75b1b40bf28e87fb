"""Machines that refuse to pin host memory, at once or past a limit, as WSL2 does."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from overbrim.memory import host
from overbrim.memory.ledger import TotalLedger
from overbrim.memory.pinned_pool import PinnedPool
from tests.engine.placement.test_replanning import WIDTH, network
from tests.support.training import ALL_ON_DISK, STREAMED, Loop, check
from tests.support.training_cases import Case, device

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def not_yet_warned():
    host._warn_of_pageable_memory.cache_clear()


def test_buffers_past_the_limit_stay_pageable_with_one_warning():
    cudart = mock.Mock()
    cudart.cudaHostRegister.side_effect = [0, 2, 2, 2]
    # A kernel's launch is what reports the error that CUDA has kept, and clears it.
    launch = mock.Mock(side_effect=RuntimeError)
    with (
        mock.patch.multiple(torch.cuda, cudart=lambda: cudart, synchronize=mock.DEFAULT) as cuda,
        mock.patch.object(torch, "ones", launch),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        pool = PinnedPool(GPU, TotalLedger())
        buffers = [host.host_zeros(64, torch.float32, GPU), host.host_pages(4096, GPU)]
        buffers.append(pool.borrow(100)[0])
        assert not pool.pin_in_place(buffers[1], pool)
        assert [len(each) for each in buffers] == [64, 4096, 100] and launch.call_count == 3
        assert len(caught) == 1 and "slower" in str(caught[0].message)
        address = buffers[0].data_ptr()
        del buffers
        assert cuda["synchronize"].call_count == 3  # Copies may still use pageable memory too.
        cudart.cudaHostUnregister.assert_called_once_with(address)


def loss(model, generator, step, rank):
    return model(torch.randn(64, WIDTH, generator=generator).to(device())).square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("granted", [0, 5])
def test_training_from_pageable_memory_matches_plain_pytorch(granted, monkeypatch):
    real, calls = torch.cuda.cudart(), []

    def register(address, nbytes, flags):
        """Past the limit, make CUDA itself fail, so that it keeps a last error."""
        calls.append(address)
        return real.cudaHostRegister(address * (len(calls) <= granted), nbytes, flags)

    limited = SimpleNamespace(**vars(real) | {"cudaHostRegister": register})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: limited)
    case = Case("blocks", "every kind of buffer crosses PCIe", network, loss)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for options in (STREAMED | {"activations": "offload"}, {"state": "host"}, ALL_ON_DISK):
            check(case, options | {"chunk_size": "64KiB"}, Loop(accumulate=3))
    assert sum("pageable" in str(each.message) for each in caught) == 1
