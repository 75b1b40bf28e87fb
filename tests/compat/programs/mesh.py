"""Layouts on a 2 x 2 mesh."""

import itertools

import pytest
import torch
import torch.distributed as dist
from colossalai.device.device_mesh import DeviceMesh
from colossalai.lazy.lazy_init import LazyInitContext, LazyTensor, _MyTensor
from colossalai.tensor import ProcessGroup
from colossalai.tensor.d_tensor.layout import Layout
from colossalai.tensor.d_tensor.layout_converter import to_global
from colossalai.tensor.d_tensor.sharding_spec import ShardingSpec

from tests.compat.programs.common import DOZEN, build, seed_all

CPU = torch.device("cpu")


def layout_of(mesh, tensor):
    even = [dim for dim, size in enumerate(tensor.shape) if size % 2 == 0]
    cuts = {dim: [axis] for axis, dim in enumerate(even[:2])}
    return Layout(mesh, CPU, ShardingSpec(tensor.dim(), cuts), tensor.shape)


def check_distribute_then_to_global_gives_the_models_back():
    mesh = DeviceMesh(torch.Tensor([0, 1, 2, 3]), (2, 2), init_process_group=True)
    _MyTensor._pre_op_fn = LazyTensor._pre_op_fn = lambda *args: seed_all(42)
    for name in DOZEN:
        with LazyInitContext(tensor_cls=_MyTensor):
            reference = build(name).state_dict()
        with LazyInitContext() as context:
            model = build(name)
        tensors = model.state_dict(keep_vars=True)
        layouts = {key: layout_of(mesh, tensor) for key, tensor in tensors.items()}
        assert context.distribute(model, layouts) is model
        assert list(model.state_dict()) == list(reference)
        for key, local in model.state_dict().items():
            parts = 2 ** len(layouts[key].sharding_spec.dim_partition_dict)
            assert type(local) is torch.Tensor
            assert local.untyped_storage().nbytes() * parts == reference[key].nbytes
            assert torch.equal(to_global(local, layouts[key]), reference[key]), key


def check_each_rank_gets_its_own_slice():
    whole = torch.arange(32.0).view(8, 4)
    for ids, axes in itertools.product(([0, 1, 2, 3], [3, 1, 0, 2]), ([0, 1], [1, 0])):
        mesh, place = DeviceMesh(torch.tensor(ids), (2, 2)), divmod(ids.index(dist.get_rank()), 2)
        layout = Layout(mesh, CPU, ShardingSpec(2, {0: axes}), whole.shape)
        with LazyInitContext():
            model = torch.nn.Linear(4, 8)
            model.weight.data.copy_(whole)
        LazyInitContext.distribute(model, {"weight": layout})
        assert torch.equal(model.weight, whole.chunk(2)[place[axes[0]]].chunk(2)[place[axes[1]]])
        assert torch.equal(to_global(model.weight, layout), whole) and model.bias.shape == (8,)
        assert torch.equal(to_global(model.weight), whole)
    with pytest.raises(ValueError, match="equal slices"):
        Layout(mesh, CPU, ShardingSpec(1, {0: [0]}), (3,))


def check_a_grid_of_process_groups():
    rank, grid = dist.get_rank(), ProcessGroup(tp_degree=2, dp_degree=2)
    assert (grid.dp_local_rank(), grid.tp_local_rank()) == divmod(rank, 2)
    assert dist.get_process_group_ranks(grid.dp_process_group()) == [rank % 2, rank % 2 + 2]
    total = torch.tensor([rank])
    dist.all_reduce(total, group=grid.tp_process_group())
    assert total == (1 if rank < 2 else 5)
