"""``Group``'s collectives, on small and large tensors."""

import pytest
import torch

from overbrim.distributed.group import CollectiveError
from overbrim.distributed.mesh import Mesh
from tests.support.training import place

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64]


def check_collectives():
    (rank, count), mesh = place(), Mesh(None, torch.device("cpu"), 60)
    group = mesh.world
    for dtype in DTYPES:
        for numel in (1, 7, 64 << 10):
            # Small integers, whose sum is exact in any order.
            rows = (torch.arange(count * numel).view(count, numel) % 31).to(dtype)
            assert torch.equal(group.exchange(rows[rank]), rows)
            group.all_reduce(total := rows[rank].clone())
            assert torch.equal(total, rows.sum(0))
            group.broadcast(last := rows[rank].clone(), count - 1)
            assert torch.equal(last, rows[-1])
    assert group.exchange_objects("x" * rank) == ["x" * each for each in range(count)]
    mesh.close(failed=False)


def check_a_rank_that_leaves():
    mesh = Mesh(None, torch.device("cpu"), 60)
    torch.distributed.barrier()
    if place()[0] == 0:
        with pytest.raises(CollectiveError):
            mesh.world.all_reduce(torch.ones(4))
    mesh.close(failed=False)


@pytest.mark.parametrize(
    ("count", "check"),
    [(2, check_collectives), (3, check_collectives), (2, check_a_rank_that_leaves)],
)
def test_group(ranks, count, check):
    ranks(count).run(check)
