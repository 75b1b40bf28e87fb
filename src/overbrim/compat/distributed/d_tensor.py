"""Device meshes and layouts of plain tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from overbrim.compat.devices import get_current_device, resolve
from overbrim.compat.distributed.groups import UserGroup, own_group
from overbrim.compat.options import later_keywords
from overbrim.errors import InvalidInput

# Each distributed tensor's ``Layout``. As an attribute it would go into the tensor's pickles.
distributed_layouts = WeakIdKeyDictionary()


class DeviceMesh:
    """The ranks ``ids``, arranged in ``mesh_shape``, which they must fill exactly.

    Its process group is made at once with ``init_process_group``, else when first needed. Ranks
    that do not fill it, or a group of several before ``launch``, raise ``InvalidInput``.

        mesh = DeviceMesh(torch.arange(4), (2, 2), init_process_group=True)
    """

    @later_keywords(
        "mesh_alpha",
        "mesh_beta",
        "device",
        neutral={"logical_mesh_id": None},
        physical_mesh_id="ids",
    )
    def __init__(
        self,
        ids: Tensor | Sequence[int],
        mesh_shape: Sequence[int],
        init_process_group: bool = False,
    ) -> None:
        self._ranks: list[int] = torch.as_tensor(ids).reshape(-1).long().tolist()
        self.shape = self.mesh_shape = tuple(mesh_shape)
        if not len(set(self._ranks)) == len(self._ranks) == math.prod(self.shape):
            raise InvalidInput(f"The ranks {self._ranks} do not fill a mesh of shape {self.shape}.")
        self._group: UserGroup | None = None
        if init_process_group:
            self.group()

    def group(self) -> UserGroup:
        if self._group is None:
            if not dist.is_initialized() and len(self._ranks) > 1:
                raise InvalidInput("A DeviceMesh of several ranks needs colossalai.launch first.")
            self._group = UserGroup(own_group([self._ranks]) if dist.is_initialized() else None)
        return self._group

    def ranks(self) -> list[int]:
        """Return the ranks in their group's order."""
        return sorted(self._ranks)

    def coordinates(self, rank: int) -> list[int]:
        if rank not in self._ranks:
            raise InvalidInput(f"Rank {rank} is not in this DeviceMesh.")
        position = self._ranks.index(rank)
        return [position // math.prod(self.shape[i + 1 :]) % n for i, n in enumerate(self.shape)]


class ShardingSpec:
    """How a tensor of ``dim_size`` dimensions is cut: ``{tensor_dim: [mesh_axes]}``.

    An unknown dimension, or an axis that is used twice, raises ``InvalidInput``.

        rows_over_axis_1 = ShardingSpec(2, {0: [1]})
    """

    @later_keywords(neutral={"sharding_sequence": None})
    def __init__(
        self, dim_size: int, dim_partition_dict: Mapping[int, Sequence[int]] | None = None
    ) -> None:
        given = dim_partition_dict or {}
        axes = [axis for each in given.values() for axis in each]
        if not all(-dim_size <= dim < dim_size for dim in given) or len(set(axes)) < len(axes):
            raise InvalidInput(
                f"{given} does not suit a tensor of {dim_size} dimensions. Map its dimensions to "
                "lists of mesh axes, and use each axis once."
            )
        self.dims = dim_size
        self.dim_partition_dict = {dim % dim_size: list(each) for dim, each in given.items()}


class Layout:
    """Which slice of a tensor of ``entire_shape`` each rank holds, on ``device_type``.

    ``Layout(device_mesh, sharding_spec, global_shape)``, as in ColossalAI 0.5, means the current
    device. A dimension that cannot be cut into equal slices raises ``InvalidInput``.

        layout = Layout(mesh, get_current_device(), ShardingSpec(2, {0: [1]}), weight.shape)
    """

    @later_keywords(global_shape="entire_shape")
    def __init__(
        self,
        device_mesh: DeviceMesh,
        device_type: Any = None,
        sharding_spec: Any = None,
        entire_shape: Sequence[int] | None = None,
    ) -> None:
        if isinstance(device_type, ShardingSpec):
            entire_shape = sharding_spec if entire_shape is None else entire_shape
            device_type, sharding_spec = None, device_type
        if not isinstance(sharding_spec, ShardingSpec) or entire_shape is None:
            raise InvalidInput("A Layout needs a ShardingSpec and the whole tensor's shape.")
        self.device_mesh = device_mesh
        self.device_type = get_current_device() if device_type is None else device_type
        self.sharding_spec, self.entire_shape = sharding_spec, torch.Size(entire_shape)
        if sharding_spec.dims != len(self.entire_shape):
            raise InvalidInput(
                f"The sharding spec has {sharding_spec.dims} dimensions, and entire_shape "
                f"{len(self.entire_shape)}."
            )
        for dim, axes in sharding_spec.dim_partition_dict.items():
            if not all(0 <= axis < len(device_mesh.shape) for axis in axes):
                raise InvalidInput(f"A mesh of shape {device_mesh.shape} lacks the axes {axes}.")
            if self.entire_shape[dim] % (parts := math.prod(device_mesh.shape[a] for a in axes)):
                raise InvalidInput(
                    f"Dimension {dim} of {list(self.entire_shape)} cannot be cut into {parts} "
                    "equal slices. Shard another one."
                )

    def _slice_of(self, rank: int) -> tuple[slice, ...]:
        """The first axis in a list makes the coarsest cut."""
        place, index = self.device_mesh.coordinates(rank), []
        for dim, size in enumerate(self.entire_shape):
            start = 0
            for axis in self.sharding_spec.dim_partition_dict.get(dim, ()):
                size //= self.device_mesh.shape[axis]
                start += place[axis] * size
            index.append(slice(start, start + size))
        return tuple(index)

    def slices(self) -> list[tuple[slice, ...]]:
        """Return each rank's index into the whole tensor, in their group's order."""
        return [self._slice_of(rank) for rank in self.device_mesh.ranks()]

    def local_part(self, whole: Tensor) -> Tensor:
        """Return a copy, since a view would keep all of ``whole`` alive."""
        part = whole[self._slice_of(dist.get_rank() if dist.is_initialized() else 0)]
        return part.to(resolve(self.device_type), copy=True, memory_format=torch.contiguous_format)


@later_keywords(dtensor="local")
def to_global(local: Tensor, layout: Layout | None = None) -> Tensor:
    """Return the whole tensor, on the device of ``local``. Collective.

    ``layout`` defaults to the one that ``LazyInitContext.distribute`` gave ``local``. If there is
    none, or ``local`` is not shaped like a slice of it, this raises ``InvalidInput``.

        whole = to_global(model.weight, layouts["weight"])
    """
    if (layout := layout or distributed_layouts.get(local)) is None:
        raise InvalidInput("This tensor is not distributed. Give to_global its Layout too.")
    whole, slices = local.new_empty(layout.entire_shape), layout.slices()
    if local.shape != whole[slices[0]].shape:
        raise InvalidInput(
            f"This layout's slices have shape {list(whole[slices[0]].shape)}, not "
            f"{list(local.shape)}."
        )
    if local.shape == whole.shape:
        return whole.copy_(local.detach())
    parts = layout.device_mesh.group().exchange(local.detach())
    for index, part in zip(slices, parts, strict=True):
        whole[index] = part
    return whole
