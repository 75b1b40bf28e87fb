"""Find tensors that share memory, such as parameters that are views of one another."""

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
    """Yield the keys of each two tensors that share an element.

    Tensors are grouped by ``storage_of`` and swept in order of offset, so many disjoint slices of
    one vector cost one sort.
    """
    by_storage = defaultdict[Hashable, list[_Key]](list)
    for key, tensor in tensors.items():
        if tensor.numel():
            by_storage[storage_of(tensor)].append(key)
    for keys in by_storage.values():
        reaching: list[_Key] = []
        for key in sorted(keys, key=lambda key: _start_byte(tensors[key])):
            tensor = tensors[key]
            reaching = [each for each in reaching if _end_byte(tensors[each]) > _start_byte(tensor)]
            yield from ((each, key) for each in reaching if _share_element(tensors[each], tensor))
            reaching.append(key)


def _start_byte(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def storage_extent(tensor: Tensor) -> int:
    """Return the index in the tensor's storage that follows its last element."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1


def _end_byte(tensor: Tensor) -> int:
    return storage_extent(tensor) * tensor.itemsize


def _share_element(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors whose byte ranges overlap really have an element in common.

    Column slices of one matrix interleave without that. Different item sizes count as sharing.
    """
    if a.itemsize != b.itemsize or _start_byte(a) == _start_byte(b):
        return True
    taken = torch.zeros(max(storage_extent(a), storage_extent(b)), dtype=torch.bool, device="cpu")
    taken.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(taken.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def describe_overlap(first: str, second: str) -> str:
    """Return the error message for two named parameters that share memory."""
    return (
        f"{first} and {second} are separate parameters on the same memory. Tie them by assigning "
        "the parameter itself (b.weight = a.weight) before prepare, or clone one."
    )
