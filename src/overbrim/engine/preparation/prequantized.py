"""Find the quantized blocks of an already quantized checkpoint in a lazy parameter's history."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from overbrim import lazy
from overbrim.chunks.quantized import PackedReader, QuantizedLoader, WordStream
from overbrim.kernels.quantized import Codec
from overbrim.lazy.history import Geometry, Version
from overbrim.lazy.storage import lazy_storage_of

# Operators that keep values and codes: casts and moves, and the joins that stack experts.
COPY_OPS = {"aten._to_copy.default", "aten.clone.default"}
JOIN_OPS = {"aten.cat.default", "aten.stack.default"}


class Prequantized(NamedTuple):
    """A checkpoint's quantization of a parameter, and a function that reads its blocks."""

    codec: Codec
    read: PackedReader | None  # None if the values were rearranged or edited after they were read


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
    read = _reader(codecs[0], version, Geometry.of(param)) if whole else None
    return Prequantized(codecs[0], read)


def _reader(
    codec: Codec, version: Version | None, view: Geometry, transposed: bool = False
) -> PackedReader | None:
    """Return a function that reads the quantized blocks of ``view``, or of its transpose.

    Return None if its history has more than casts, copies, transposes, and joins along block
    boundaries.
    """
    if version is None or version.geometry is None or version.geometry.dtype != view.dtype:
        return None
    if not _is_whole(view, version.nbytes) and len(view.shape) > 1:
        view, transposed = _transpose(view), not transposed
    if not (_is_whole(view, version.nbytes) and _is_whole(version.geometry, version.nbytes)):
        return None
    if transposed and view.shape != version.geometry.shape:
        return None
    function, arguments = version.recorded.function, version.recorded.arguments
    if isinstance(function, QuantizedLoader):
        return function.read_transposed if transposed else function.read_packed
    if str(function) in COPY_OPS:
        return _reader(codec, arguments["self"].version, arguments["self"].geometry, transposed)
    if str(function) not in JOIN_OPS or transposed:
        return None
    rows, parts = math.prod(version.geometry.shape[: arguments.get("dim", 0)]), []
    for each in arguments["tensors"]:
        read, numel = _reader(codec, each.version, each.geometry), math.prod(each.geometry.shape)
        if read is None or numel % (rows * codec.block_numel):
            return None
        parts.append((read, codec.words(numel // rows)))

    def interleave() -> Iterator[Tensor]:
        streams = [(WordStream(read()), row_words) for read, row_words in parts]
        for _ in range(rows):
            for stream, row_words in streams:
                yield from stream.take(row_words)

    return interleave


def _transpose(view: Geometry) -> Geometry:
    shape, stride = ((*each[:-2], each[-1], each[-2]) for each in (view.shape, view.stride))
    return replace(view, shape=shape, stride=stride)


def _is_whole(view: Geometry, nbytes: int) -> bool:
    """Return whether a floating view covers all ``nbytes`` of its storage, in order."""
    strides = [stride for stride, size in zip(view.stride, view.shape, strict=True) if size > 1]
    in_order = strides == sorted(strides, reverse=True) and view.covers(nbytes)
    return in_order and view.dtype.is_floating_point and not view.neg
