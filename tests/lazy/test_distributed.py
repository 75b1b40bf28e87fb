import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from overbrim.errors import InvalidInput
from overbrim.lazy import distribute, is_lazy, lazy_init, materialize
from tests.lazy.comparing import build_both, same_bits, sharing, tensors_of
from tests.support.lazy_cases import LAZY_CASES, WIDTH


def every_case(shape, device="cpu"):
    mesh = init_device_mesh(device, shape)
    for build in LAZY_CASES.values():
        eager, lazy = build_both(build)
        wanted = {
            name: [Shard(0), Shard(-1)][: mesh.ndim]
            for name, tensor in eager.named_parameters()
            if tensor.dim() and tensor.numel()
        }
        assert distribute(lazy, mesh, wanted) is lazy
        assert sharing(lazy, id) == sharing(eager, id)
        assert not any(map(is_lazy, tensors_of(lazy).values()))
        ours, theirs = (dict([*m.named_parameters(), *m.named_buffers()]) for m in (lazy, eager))
        assert list(ours) == list(theirs)
        for name, tensor in theirs.items():
            placements = wanted.get(name, [Replicate()] * mesh.ndim)
            expected = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
            assert ours[name].placements == expected.placements
            assert ours[name].requires_grad == tensor.requires_grad
            assert same_bits(ours[name].to_local(), expected.to_local()), name


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_every_case_on_uneven_and_two_dimensional_meshes(ranks, shape):
    ranks(4).run(every_case, shape)


@pytest.mark.gpu
def test_every_case_on_cuda(ranks):
    ranks(2).run(every_case, (2,), "cuda")


def train_with_an_earlier_optimizer():
    mesh = init_device_mesh("cpu", (4,))
    torch.manual_seed(0)
    eager, x = LAZY_CASES["tied"](), torch.randn(4, WIDTH)
    torch.manual_seed(dist.get_rank())
    with lazy_init():
        lazy = LAZY_CASES["tied"]()
    optimizers = [torch.optim.Adagrad(model.parameters(), lr=0.1) for model in (eager, lazy)]
    distribute(lazy, mesh, {"b.weight": [Shard(0)]})
    assert lazy.a.weight.placements == (Shard(0),)

    eager(x).square().sum().backward()
    lazy(DTensor.from_local(x, mesh)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    for ours, theirs in zip(lazy.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)


def test_first_ranks_values_and_an_earlier_optimizer(ranks):
    ranks(4).run(train_with_an_earlier_optimizer)


def refuse_bad_requests():
    mesh = init_device_mesh("cpu", (4,))
    _, model = build_both(LAZY_CASES["tied"])
    requests = {
        "Did you mean 'a.weight'": {"a.wieght": [Shard(0)]},
        "one Shard or Replicate for each": {"a.bias": Shard(0)},
        "mesh's 1 dimensions": {"a.bias": [Shard(0), Replicate()]},
        "Partial": {"a.bias": [Partial()]},
        "along dimension 1": {"a.bias": [Shard(1)]},
        "a.weight and b.weight are tied": {"a.weight": [Shard(0)], "b.weight": [Shard(1)]},
        "expected a Mapping": [Shard(0)],
    }
    for message, placements in requests.items():
        with pytest.raises(InvalidInput, match=message):
            distribute(model, mesh, placements)
    assert all(map(is_lazy, model.parameters()))
    with pytest.raises(InvalidInput, match="DTensor already"):
        distribute(distribute(model, mesh, {}), mesh, {})


def test_bad_requests_change_nothing(ranks):
    ranks(4).run(refuse_bad_requests)


def broadcast_in_a_constructor():
    torch.manual_seed(0)
    expected = torch.nn.Linear(3, 3).weight
    torch.manual_seed(dist.get_rank())
    with lazy_init():
        layer = torch.nn.Linear(3, 3)
        dist.broadcast(layer.weight.data, src=0)
        dist.barrier()
    assert torch.equal(materialize(layer).weight, expected)


def test_collective_inside_lazy_init(ranks):
    ranks(4).run(broadcast_in_a_constructor)
