"""Find the quantized blocks of an already quantized checkpoint in a lazy parameter's history."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from overbrim import lazy
from overbrim.chunks.quantized import QuantizedLoader
from overbrim.kernels.quantized import BLOCK_NUMEL, Codec
from overbrim.lazy.history import Geometry, Version
from overbrim.lazy.storage import lazy_storage_of

_Read = Callable[[], Tensor]
# Operators that keep values and codes: casts and moves, and the joins that stack experts.
COPY_OPS = {"aten._to_copy.default", "aten.clone.default"}
JOIN_OPS = {"aten.cat.default", "aten.stack.default"}


class Prequantized(NamedTuple):
    """A checkpoint's quantization of a parameter, and a function that reads its blocks."""

    codec: Codec
    read: _Read | None  # None if the values were rearranged or edited after they were read


def find_prequantized(param: Tensor) -> Prequantized | None:
    """Return how the checkpoint quantized a lazy parameter, or None if no part of it is."""
    if not lazy.is_lazy(param) or (version := lazy_storage_of(param).version) is None:
        return None
    codecs, seen, waiting = [], {version}, [version]
    while waiting:
        recorded = waiting.pop().recorded
        if isinstance(recorded.function, QuantizedLoader):
            codecs.append(recorded.function.codec)
        waiting += [each for each in recorded.inputs if each not in seen]
        seen.update(recorded.inputs)
    if not codecs:
        return None
    whole = len(set(codecs)) == 1 and lazy_storage_of(param).memory is None
    return Prequantized(codecs[0], _reader(version, Geometry.of(param)) if whole else None)


def _reader(version: Version | None, view: Geometry) -> _Read | None:
    """Return a function that reads the quantized blocks of ``view``, flat and in order.

    Return None if its history has more than casts, copies and joins along block boundaries.
    """
    if version is None or version.geometry is None or version.geometry.dtype != view.dtype:
        return None
    if not (_is_whole(view, version.nbytes) and _is_whole(version.geometry, version.nbytes)):
        return None
    function, arguments = version.recorded.function, version.recorded.arguments
    if isinstance(function, QuantizedLoader):
        return function.read_packed
    if str(function) in COPY_OPS:
        return _reader(arguments["self"].version, arguments["self"].geometry)
    if str(function) not in JOIN_OPS:
        return None
    rows, parts = math.prod(version.geometry.shape[: arguments.get("dim", 0)]), []
    for each in arguments["tensors"]:
        read = _reader(each.version, each.geometry)
        if read is None or math.prod(each.geometry.shape) % (rows * BLOCK_NUMEL):
            return None
        parts.append(read)
    return lambda: torch.cat([read().view(rows, -1) for read in parts], 1).view(-1)


def _is_whole(view: Geometry, nbytes: int) -> bool:
    """Return whether a floating view covers all ``nbytes`` of its storage, in order."""
    strides = [stride for stride, size in zip(view.stride, view.shape, strict=True) if size > 1]
    in_order = strides == sorted(strides, reverse=True) and view.covers(nbytes)
    return in_order and view.dtype.is_floating_point and not view.neg
