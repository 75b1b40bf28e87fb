"""``distribute``: from lazy tensors to DTensors, with one whole tensor alive at a time."""

from __future__ import annotations

import difflib
import gc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from overbrim.errors import InvalidInput
from overbrim.lazy.models import materialize_rest
from overbrim.lazy.storage import is_lazy
from overbrim.lazy.tensor import compute
from overbrim.platform.torch_private import internals

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement


def distribute(
    model: nn.Module, mesh: DeviceMesh, placements_by_name: Mapping[str, Sequence[Placement]]
) -> nn.Module:
    """Turn the model's parameters and buffers into DTensors, in place, one at a time.

    Call it on every rank: all get the values of the mesh's first rank. The modules get new
    parameter objects. Ties hold, and existing optimizers are pointed at the new parameters.

    Args:
        model: A lazy or ordinary module.
        mesh: The ``DeviceMesh`` to distribute over.
        placements_by_name: For a parameter's or buffer's name, one ``Shard`` or ``Replicate`` for
            each dimension of the mesh. Those without an entry are replicated.

    Returns:
        The same model.

    Raises:
        InvalidInput: A name is unknown, placements do not suit the mesh or the tensor, tied names
            have different ones, or the model has DTensors already. The model is then unchanged.

    Example:
        >>> mesh = init_device_mesh("cuda", (2, 4))
        >>> overbrim.distribute(model, mesh, {"fc.weight": [Replicate(), Shard(0)]})
    """
    from torch.distributed.tensor import Replicate

    placements = _checked(model, mesh, placements_by_name)
    replicated = (Replicate(),) * mesh.ndim
    replaced: dict[Tensor, Tensor] = {}
    for module in model.modules():
        own = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        for name, tensor in own:
            if tensor not in replaced:
                replaced[tensor] = _to_dtensor(tensor, mesh, placements.get(tensor, replicated))
            setattr(module, name, replaced[tensor])
    _update_optimizers(replaced)
    materialize_rest(model)
    return model


def _to_dtensor(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    with internals.plain_torch(dispatch_subclasses=True):
        dtensor: Tensor = distribute_tensor(compute(tensor), mesh, placements)
    if isinstance(tensor, nn.Parameter):
        dtensor = nn.Parameter(dtensor, tensor.requires_grad)
    vars(dtensor).update(vars(tensor))
    return dtensor


def _update_optimizers(replaced: dict[Tensor, Tensor]) -> None:
    """A DTensor has slots, so Python cannot turn a parameter into one, as ``materialize`` does.

    Nothing leads from a parameter to its optimizers, and left alone they would silently train
    the old objects. So they are looked up among all live objects.
    """
    for optimizer in gc.get_objects():
        if not issubclass(type(optimizer), torch.optim.Optimizer):
            continue
        for group in vars(optimizer).get("param_groups", ()):
            for index, old in enumerate(group["params"]):
                if old in replaced:
                    new = group["params"][index] = replaced[old]
                    if old in optimizer.state:
                        state = optimizer.state.pop(old)
                        optimizer.state[new] = {k: _like(new, k, v) for k, v in state.items()}


def _like(parameter: Tensor, key: str, state: object) -> object:
    from torch.distributed.tensor import DTensor

    assert isinstance(parameter, DTensor)
    if isinstance(state, Tensor) and state.shape == parameter.shape and key != "step":
        return _to_dtensor(state, parameter.device_mesh, parameter.placements)
    return compute(state) if is_lazy(state) else state


def _checked(
    model: nn.Module, mesh: DeviceMesh, placements_by_name: Mapping[str, Sequence[Placement]]
) -> dict[Tensor, tuple[Placement, ...]]:
    """Refuse a bad request before the model changes."""
    from torch.distributed.tensor import DTensor

    for value, kind in ((model, nn.Module), (mesh, DeviceMesh), (placements_by_name, Mapping)):
        if not isinstance(value, kind):
            raise InvalidInput(
                f"distribute(model, mesh, placements_by_name) expected a {kind.__name__}, but got "
                f"a {type(value).__name__}."
            )
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            raise InvalidInput(f"{name} is a DTensor already. Call distribute once on a model.")

    chosen: dict[Tensor, tuple[Placement, ...]] = {}
    for name, given in placements_by_name.items():
        if name not in tensors:
            close = difflib.get_close_matches(str(name), tensors, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Use the names of state_dict()."
            raise InvalidInput(f"The model has no parameter or buffer {name!r}. {fix}")
        placements = _normalized(name, tensors[name], given, mesh.ndim)
        if chosen.setdefault(tensors[name], placements) != placements:
            tied = [other for other in placements_by_name if tensors.get(other) is tensors[name]]
            raise InvalidInput(f"{' and '.join(tied)} are tied, so give them the same placements.")
    return chosen


def _normalized(name: str, tensor: Tensor, given: object, ndim: int) -> tuple[Placement, ...]:
    from torch.distributed.tensor import Replicate, Shard

    if (
        not isinstance(given, Sequence)
        or len(given) != ndim
        or not all(isinstance(each, Shard | Replicate) for each in given)
    ):
        raise InvalidInput(
            f"{name} has the placements {given!r}. Give a list with one Shard or Replicate for "
            f"each of the mesh's {ndim} dimensions."
        )
    for each in given:
        if isinstance(each, Shard) and not -tensor.dim() <= each.dim < tensor.dim():
            raise InvalidInput(
                f"{name} has shape {tuple(tensor.shape)}, so it cannot be sharded along dimension "
                f"{each.dim}. Choose another dimension, or Replicate()."
            )
    return tuple(Shard(p.dim % tensor.dim()) if type(p) is Shard else p for p in given)
