"""Deferred construction: record what a constructor does, and replay it one tensor at a time."""

from overbrim.lazy.context import lazy_init
from overbrim.lazy.distributed import distribute
from overbrim.lazy.models import materialize, materialize_rest
from overbrim.lazy.storage import has_no_memory, is_aliased, is_lazy
from overbrim.lazy.tensor import (
    LazyTensor,
    become,
    compute,
    deferred,
    is_uninitialized,
    make_lazy_subclass,
)

__all__ = [
    "LazyTensor",
    "become",
    "compute",
    "deferred",
    "distribute",
    "has_no_memory",
    "is_aliased",
    "is_lazy",
    "is_uninitialized",
    "lazy_init",
    "make_lazy_subclass",
    "materialize",
    "materialize_rest",
]
