"""Uneven work, and then a collective of the program's own on the compute stream."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import overbrim
from tests.support import late
from tests.support.models import gpt2
from tests.support.training import adamw, place, prepare
from tests.support.training_cases import device

TIGHT = {"weights": "streamed", "state": "host", "chunk_size": 17000, "timeout": 20}
if not torch.cuda.is_available():
    TIGHT["device_memory"] = 220_000


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))


def summed_after_uneven(work):
    """Only the slower rank reads each sum, so the other runs ahead of its own collective."""
    (rank, _), totals = place(), []
    for _ in range(3):
        for _ in range(1 + 2 * rank):
            metric = work().detach().sum().float()
        late.all_reduce(metric)
        totals.append(metric)
        if rank == 1:
            late.synchronize()
            metric.item()
    late.synchronize()
    return torch.stack(totals).cpu()


def evaluate():
    model, _ = prepare(network(), **TIGHT)
    with torch.no_grad():
        totals = summed_after_uneven(lambda: model(torch.ones(2, 64)))
        torch.testing.assert_close(totals, 2 * network()(torch.ones(2, 64)).sum().expand(3))
    dist.barrier()


def generate():
    torch.manual_seed(0)
    plain, prompt = gpt2().eval().to(device()), torch.arange(4, device=device())[None]
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    torch.manual_seed(0)
    model, _ = prepare(gpt2().eval(), **TIGHT | {"chunk_size": 1000})
    totals = summed_after_uneven(lambda: model.generate(prompt, **options))
    assert totals.tolist() == [2 * plain.generate(prompt, **options).sum().item()] * 3
    dist.barrier()


def train():
    model, plain, batch = network(), network(), torch.ones(2, 64)
    optimizer, plain_optimizer = prepare(model, adamw(model), **TIGHT)[1], adamw(plain)

    def work():
        (loss := model(batch).square().sum()).backward()
        return loss

    summed_after_uneven(work)
    (plain(batch).square().sum() * 3 * (1 + 3) / 2).backward()
    optimizer.step()
    plain_optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.any_device
@pytest.mark.parametrize("program", [evaluate, generate, train])
def test_a_rank_serves_others_from_behind_its_own_collective(ranks, program):
    ranks(2).run(program)


def in_another_order():
    model, rank = network(), place()[0]
    _, optimizer = prepare(model, adamw(model), **TIGHT | {"timeout": 2})
    metric = torch.ones(1)
    if rank == 0:
        late.all_reduce(metric)
    with pytest.raises(overbrim.RankFailure, match="collective of the program's own"):
        optimizer.step()
    if rank == 1:
        late.all_reduce(metric)
    late.synchronize()


def test_what_cannot_proceed_ends_in_a_rank_failure(ranks):
    ranks(2).run(in_another_order)
