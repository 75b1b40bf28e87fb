"""``Group``'s collectives, run on one of the user's own process groups."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from overbrim.distributed.group import Group


class UserGroup(Group):
    """A ``Group`` for collectives that must keep their order with the user's own.

    ``None`` is the default group, or this process alone if there is none. It owns no connection,
    and no state that changes. Collectives run on the caller's thread and stream.
    """

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group, self._backends = process_group, ""
        if dist.is_initialized():
            super().__init__(dist.get_rank(process_group), dist.get_world_size(process_group))
            self._backends = dist.get_backend_config(process_group)
        else:
            super().__init__()

    def __reduce__(self) -> tuple[type[UserGroup], tuple[dist.ProcessGroup | None]]:
        """Programs pickle the models that hold one, and ``Group`` holds a lambda."""
        return UserGroup, (self.process_group,)

    def collective_device(self, tensor: Tensor) -> torch.device:
        """Return the device on which the group's back ends can send this tensor."""
        if self.size == 1 or f"{tensor.device.type}:" in self._backends:
            return tensor.device
        return torch.device("cpu" if "cpu:" in self._backends else "cuda")

    def all_gather(self, whole: Tensor) -> None:
        if self.size > 1:
            with self._staged(as_bytes(whole)) as staged:
                parts = list(staged.view(self.size, -1))
                dist.all_gather(parts, self.part(staged).clone(), self.process_group)

    def all_reduce(self, tensor: Tensor) -> None:
        if self.size > 1:
            with self._staged(tensor) as staged:
                dist.all_reduce(staged, group=self.process_group)

    def reduce_scatter(self, whole: Tensor) -> None:
        on_gpu = self.collective_device(whole).type == "cuda"
        if self.size > 1 and on_gpu and "cuda:nccl" in self._backends:
            parts = list(whole.to(self.collective_device(whole)).view(self.size, -1))
            dist.reduce_scatter(mine := torch.empty_like(parts[0]), parts, group=self.process_group)
            self.part(whole).copy_(mine)
        else:
            self.all_reduce(whole)

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        if self.size > 1 and tensor.numel():
            with self._staged(as_bytes(tensor)) as staged:
                dist.broadcast(staged, group=self.process_group, group_src=root)

    def any(self, flag: bool) -> bool:
        """Return whether the flag is set on any rank. Collective."""
        self.all_reduce(count := torch.tensor([int(flag)], device="cpu"))
        return bool(count)

    @contextmanager
    def _staged(self, tensor: Tensor) -> Iterator[Tensor]:
        staged = tensor.to(self.collective_device(tensor))
        yield staged
        if staged is not tensor:
            tensor.copy_(staged)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes, flat. They are a view if it is contiguous."""
    flat = tensor.detach().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)
