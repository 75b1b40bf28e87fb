"""Find parameters that are on the same memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

_Key = TypeVar("_Key")


def overlapping_pairs(
    tensors: Mapping[_Key, Tensor], storage_of: Callable[[Tensor], Hashable]
) -> Iterator[tuple[_Key, _Key]]:
    """Yield the keys of each two that share an element. Slices of one vector cost one sort."""
    by_storage = defaultdict[Hashable, list[_Key]](list)
    for key, tensor in tensors.items():
        if tensor.numel():
            by_storage[storage_of(tensor)].append(key)
    for keys in by_storage.values():
        reaching: list[_Key] = []
        for key in sorted(keys, key=lambda key: _start(tensors[key])):
            reaching = [each for each in reaching if _end(tensors[each]) > _start(tensors[key])]
            yield from ((each, key) for each in reaching if _touch(tensors[each], tensors[key]))
            reaching.append(key)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def storage_extent(tensor: Tensor) -> int:
    """Return the index in its storage that follows the tensor's last element."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1


def _end(tensor: Tensor) -> int:
    return storage_extent(tensor) * tensor.itemsize


def _touch(a: Tensor, b: Tensor) -> bool:
    """Their ranges meet, but column slices of one matrix interleave without touching."""
    if a.itemsize != b.itemsize or _start(a) == _start(b):
        return True
    taken = torch.zeros(max(_end(a), _end(b)) // a.itemsize, dtype=torch.bool, device="cpu")
    taken.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(taken.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def describe_overlap(first: str, second: str) -> str:
    return (
        f"{first} and {second} are separate parameters on the same memory. Tie them by assigning "
        "the parameter itself (b.weight = a.weight) before prepare, or clone one."
    )
