import psutil
import pytest
import torch

from overbrim.errors import DoesNotFit
from overbrim.memory.host import host_zeros
from overbrim.memory.ledger import Ledger
from overbrim.platform import resources


def test_ledger_refuses_to_pass_its_budget_or_go_negative():
    ledger = Ledger(100)
    ledger.charge(70)
    ledger.release(20)
    assert (ledger.used_bytes, ledger.peak_bytes, ledger.fits(50)) == (50, 70, True)
    with pytest.raises(AssertionError):
        ledger.charge(51)
    with pytest.raises(AssertionError):
        ledger.release(51)


@pytest.mark.parametrize("pin_for", [None, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_host_buffer_costs_its_own_size_and_is_given_back(pin_for):
    where = pin_for and torch.zeros(1, device=pin_for).device
    host_zeros(1 << 22, torch.uint8, where).fill_(1)  # Loads the kernels.
    process, nbytes = psutil.Process(), 280 << 20  # A power of two would be 512 MiB.
    before = process.memory_info().rss
    buffer = host_zeros(nbytes, torch.uint8, where)
    assert buffer.is_pinned() == bool(pin_for) and buffer.max() == 0
    buffer.fill_(1)
    assert process.memory_info().rss - before == pytest.approx(nbytes, rel=0.05)
    del buffer
    assert process.memory_info().rss - before < nbytes / 20


def test_an_empty_buffer_needs_no_pinning():
    assert host_zeros(0, torch.int16, torch.device("cuda")).shape == (0,)


def test_memory_that_the_system_lacks_or_refuses_is_explained(monkeypatch):
    with pytest.raises(DoesNotFit, match="the machine has only"):
        host_zeros(resources.free_host_bytes() + (1 << 30), torch.uint8)
    monkeypatch.setattr(resources, "free_host_bytes", lambda: 1 << 62)
    with pytest.raises(DoesNotFit, match="ulimit -v"):
        host_zeros(1 << 60, torch.uint8)
