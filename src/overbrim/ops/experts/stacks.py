"""Stand a small key in for a frozen stack of experts, so that an operator reads it in pieces.

A key is a CPU tensor, and so one compiled graph serves every layer. Autograd saves the key in place
of the stack, and backward reads the pieces again.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import Protocol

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


_by_stack = weakref.WeakValueDictionary[int, StackReader]()  # by the parameter's id
# By a number that is never used again, as an id may be while an old graph still holds its key.
_by_number = weakref.WeakValueDictionary[int, StackReader]()
_numbers, _counter = weakref.WeakKeyDictionary[StackReader, int](), itertools.count()


def register(stack: Tensor, reader: StackReader) -> None:
    """Let ``reader`` serve this parameter, for as long as the caller keeps both alive."""
    _numbers[reader] = next(_counter)
    _by_stack[id(stack)] = _by_number[_numbers[reader]] = reader


def reader_of(stack: Tensor) -> StackReader | None:
    """Return a parameter's reader, or None if it has to be used whole."""
    reader = _by_stack.get(id(stack))
    return reader if reader is not None and reader.is_frozen() else None


def key_of(reader: StackReader) -> Tensor:
    """Return the key of a stack's present values."""
    return torch.tensor([_numbers[reader], reader.version()], device="cpu")


def pieces(key: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Read the stack behind a key. As autograd would, raise if it has been edited since."""
    number, version = key.tolist()
    if (reader := _by_number.get(number)) is None:
        raise OverbrimError("This graph's prepared model has been dropped. Keep it until backward.")
    if reader.version() != version:
        raise RuntimeError(
            f"{reader.name} is needed for gradient computation, and has been modified by an "
            "inplace operation since forward. Edit it after backward."
        )
    return reader.pieces()
