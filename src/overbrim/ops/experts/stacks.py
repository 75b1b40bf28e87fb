"""Stand a small key in for a frozen stack of experts, so that an operator reads it in pieces.

A key is a CPU tensor, and so one compiled graph serves every layer. Autograd saves the key in place
of the stack, and backward reads the pieces again. An adapted stack that is used whole has a key
too, by which backward finds the edits that autograd misses.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from overbrim.errors import OverbrimError


class StackReader(Protocol):
    """The engine's side: it fetches and dequantizes one stack."""

    name: str

    @property
    def dtype(self) -> torch.dtype:
        """That of the pieces."""

    def is_frozen(self) -> bool:
        """Return whether the stack still needs no gradient."""

    def version(self) -> int:
        """Return a number that grows with each edit that autograd would notice."""

    def pieces(self) -> Iterator[tuple[int, Tensor]]:
        """Yield runs of experts, each with its first one's number. A run lasts until the next."""


class StackWatch(Protocol):
    """The engine's side: it finds the writes to one stack that autograd would not notice."""

    name: str

    def version(self) -> int:
        """Return a number that grows with each such write."""


_readers = weakref.WeakValueDictionary[int, StackReader]()  # by the parameter's id
_watches = weakref.WeakValueDictionary[int, StackWatch]()  # likewise
# By a number that is never used again, as an id may be while an old graph still holds its key.
_by_number = weakref.WeakValueDictionary[int, Any]()
_numbers, _counter = weakref.WeakKeyDictionary[StackReader | StackWatch, int](), itertools.count()
_NO_MARK = [-1, 0]  # All keys have one shape, so that no graph is compiled again for another.


def register(stack: Tensor, reader: StackReader) -> None:
    """Let ``reader`` serve this parameter, for as long as the caller keeps both alive."""
    _numbers[reader] = next(_counter)
    _readers[id(stack)] = _by_number[_numbers[reader]] = reader


def register_watch(stack: Tensor, watch: StackWatch) -> None:
    """Let ``watch`` guard this parameter, for as long as the caller keeps both alive."""
    _numbers[watch] = next(_counter)
    _watches[id(stack)] = _by_number[_numbers[watch]] = watch


def reader_of(stack: Tensor) -> StackReader | None:
    """Return a parameter's reader, or None if it has to be used whole."""
    reader = _readers.get(id(stack))
    return reader if reader is not None and reader.is_frozen() else None


def unversioned_writes(tensor: Tensor) -> int:
    """Return the count of a stack's watch, or 0 for a tensor that has none."""
    watch = _watches.get(id(tensor))
    return 0 if watch is None else watch.version()


def key_of(stack: Tensor, reader: StackReader | None) -> Tensor | None:
    """Return the key of a stack's present values, or None if it has no reader and no watch.

    It holds a number and a version for each. Without gradients, no backward needs the watch.
    """
    watch = _watches.get(id(stack)) if torch.is_grad_enabled() else None
    if reader is None and watch is None:
        return None
    marks = [[_numbers[each], each.version()] if each else _NO_MARK for each in (reader, watch)]
    return torch.tensor(marks, device="cpu")


def pieces(weights: Tensor | None, key: Tensor | None) -> Iterable[tuple[int, Tensor]]:
    """Return ``weights`` as one piece, or without them, read the stack behind the key.

    As autograd would, raise if the stack has been edited since the key was made.
    """
    found = [] if key is None else [_unedited(*mark) for mark in key.tolist() if mark != _NO_MARK]
    return found[0].pieces() if weights is None else [(0, weights)]


def _unedited(number: int, version: int) -> Any:
    """Return the reader or watch with this number, which must still have this version."""
    if (found := _by_number.get(number)) is None:
        raise OverbrimError("This graph's prepared model has been dropped. Keep it until backward.")
    if found.version() != version:
        raise RuntimeError(
            f"{found.name} is needed for gradient computation, and has been modified by an "
            "inplace operation since forward. Edit it after backward."
        )
    return found
