"""Stand a small key in for a frozen stack of experts, so that an operator reads it in pieces.

A key is a CPU tensor, and so one compiled graph serves every layer. Autograd saves the key in place
of the stack, and backward reads the pieces again. An adapted stack that is used whole has a key
too, which names its ``StackWatch``.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from overbrim.errors import OverbrimError
from overbrim.ops.experts.stack_watch import StackWatch, edited_error, forward_time


class StackReader(Protocol):
    """The engine's side: it fetches and dequantizes one stack."""

    name: str

    @property
    def dtype(self) -> torch.dtype:
        """That of the pieces."""

    @property
    def quantized(self) -> bool:
        """Whether the stack is quantized, and so cannot be written to."""

    def is_frozen(self) -> bool:
        """Return whether the stack still needs no gradient."""

    def version(self) -> int:
        """Return a number that grows with each edit that autograd would notice."""

    def pieces(self) -> Iterator[tuple[int, Tensor]]:
        """Yield runs of experts, each with its first one's number. A run lasts until the next."""


_readers = weakref.WeakValueDictionary[int, StackReader]()  # by the parameter's id
_watches = weakref.WeakKeyDictionary[nn.Module, dict[str, StackWatch]]()  # by the stack's name
# By a number that is never used again, as an id may be while an old graph still holds its key.
_by_number = weakref.WeakValueDictionary[int, Any]()
_numbers, _counter = weakref.WeakKeyDictionary[StackReader | StackWatch, int](), itertools.count()
_NONE = -1, 0  # All keys have one shape, so that no graph is compiled again for another.


def _give_number(holder: StackReader | StackWatch) -> None:
    _numbers[holder] = next(_counter)
    _by_number[_numbers[holder]] = holder


def register(stack: Tensor, reader: StackReader) -> None:
    """Let ``reader`` serve this parameter, for as long as the caller keeps both alive."""
    _give_number(reader)
    _readers[id(stack)] = reader


def reader_of(stack: Tensor) -> StackReader | None:
    """Return a parameter's reader, or None if it has to be used whole."""
    reader = _readers.get(id(stack))
    return reader if reader is not None and reader.is_frozen() else None


def watch_of(experts: nn.Module, name: str) -> StackWatch:
    """Return the watch of a module's stack, which lives as long as the module."""
    watches = _watches.setdefault(experts, {})
    if name not in watches:
        watches[name] = StackWatch(f"{type(experts).__name__}.{name}")
        _give_number(watches[name])
    return watches[name]


def key_of(reader: StackReader | None, watch: StackWatch | None) -> Tensor | None:
    """Return the reader's number and version, and the watch's number and the forward's time."""
    if reader is None and watch is None:
        return None
    read = _NONE if reader is None else (_numbers[reader], reader.version())
    watched = _NONE if watch is None else (_numbers[watch], forward_time())
    return torch.tensor([*read, *watched], device="cpu")


def pieces(
    weights: Tensor | None, key: Tensor | None, product: Tensor
) -> Iterable[tuple[int, Tensor]]:
    """Return ``weights`` as one piece, or without them, read the stack behind the key.

    As autograd would, raise if the stack has been edited since the key was made. A watch raises
    later, and meanwhile marks ``product``, which the caller computes from the pieces.
    """
    number, version, watch_number, time = (*_NONE, *_NONE) if key is None else key.tolist()
    if weights is not None:
        found: Iterable[tuple[int, Tensor]] = [(0, weights)]
    elif (reader := _numbered(number)).version() == version:
        found = reader.pieces()
    else:
        raise edited_error(reader.name)
    return found if watch_number < 0 else _numbered(watch_number).hashed(found, time, product)


def _numbered(number: int) -> Any:
    if (found := _by_number.get(number)) is None:
        raise OverbrimError("This graph's prepared model has been dropped. Keep it until backward.")
    return found
