"""Follow a lazy parameter's history to its files, to read their codes or values in parts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from overbrim import lazy
from overbrim.chunks.quantized import LoadsInParts, PartReader, PartStream, QuantizedLoader
from overbrim.kernels.quantized import Codec
from overbrim.lazy.history import Geometry, Operand, Version
from overbrim.lazy.storage import lazy_storage_of

# Operators that keep values and codes: casts and moves, and the joins that stack experts.
COPY_OPS = {"aten._to_copy.default", "aten.clone.default"}
JOIN_OPS = {"aten.cat.default", "aten.stack.default"}
_CPU = torch.device("cpu")


class Prequantized(NamedTuple):
    """A checkpoint's quantization of a parameter, and a function that reads its blocks."""

    codec: Codec
    read: PartReader | None  # None if the values were rearranged or edited after they were read


def find_prequantized(param: Tensor, where: torch.device = _CPU) -> Prequantized | None:
    """Return how its checkpoint or loader quantized a lazy parameter, or None if no part of it is.

    What the loader has yet to round is rounded on ``where``.
    """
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
    read = _reader(codecs[0], version, Geometry.of(param), where) if whole else None
    return Prequantized(codecs[0], read)


def values_in_parts(param: Tensor) -> Iterator[Tensor]:
    """Yield a parameter's flat values. Those that come straight from files are never all held."""
    storage = lazy_storage_of(param) if lazy.is_lazy(param) else None
    if storage is not None and storage.memory is None:
        read = _reader(None, storage.version, Geometry.of(param), _CPU)
        if read is not None:
            return read()
    return iter([lazy.compute(param).reshape(-1)])


def _reader(
    codec: Codec | None,
    version: Version | None,
    view: Geometry,
    where: torch.device,
    transposed: bool = False,
) -> PartReader | None:
    """Return a reader of the quantized blocks of ``view``, or with no codec, of its values.

    Return None if its history has more than casts, copies, transposes, and joins along block
    boundaries. With ``transposed``, the last two dimensions of ``view`` are swapped.
    """
    if version is None or version.geometry is None or version.geometry.dtype != view.dtype:
        return None
    if not _is_whole(view, version.nbytes) and len(view.shape) > 1:
        view, transposed = _transpose(view), not transposed
    if not (_is_whole(view, version.nbytes) and _is_whole(version.geometry, version.nbytes)):
        return None
    if transposed and (codec is None or view.shape != version.geometry.shape):
        return None
    function, arguments = version.recorded.function, version.recorded.arguments
    if codec is not None and isinstance(function, QuantizedLoader):
        if (rounding := function.rounding) is not None and not transposed:
            return lambda: rounding.pack(values_in_parts(rounding.source), where)
        return function.read_transposed if transposed else function.read_packed
    if codec is None and isinstance(function, LoadsInParts):
        return function.read_parts
    read = None
    if str(function) in COPY_OPS:
        copied = arguments["self"]
        read = _reader(codec, copied.version, copied.geometry, where, transposed)
    elif str(function) in JOIN_OPS and not transposed:
        rows = math.prod(version.geometry.shape[: arguments.get("dim", 0)])
        read = _joined(codec, arguments["tensors"], rows, where)
    if read is None or codec is not None:
        return read
    return lambda: (part.to(view.dtype) for part in read())


def _joined(
    codec: Codec | None, operands: Sequence[Operand], rows: int, where: torch.device
) -> PartReader | None:
    """Return a reader that takes each of ``rows`` rows from every operand in turn."""
    parts = []
    for each in operands:
        read = _reader(codec, each.version, each.geometry, where)
        numel = math.prod(each.geometry.shape)
        if read is None or (codec is not None and numel % (rows * codec.block_numel)):
            return None
        parts.append((read, numel // rows if codec is None else codec.words(numel // rows)))

    def interleave() -> Iterator[Tensor]:
        streams = [(PartStream(read()), row_length) for read, row_length in parts]
        for _ in range(rows):
            for stream, row_length in streams:
                yield from stream.take(row_length)

    return interleave


def _transpose(view: Geometry) -> Geometry:
    shape, stride = ((*each[:-2], each[-1], each[-2]) for each in (view.shape, view.stride))
    return replace(view, shape=shape, stride=stride)


def _is_whole(view: Geometry, nbytes: int) -> bool:
    """Return whether a floating view covers all ``nbytes`` of its storage, in order."""
    strides = [stride for stride, size in zip(view.stride, view.shape, strict=True) if size > 1]
    in_order = strides == sorted(strides, reverse=True) and view.covers(nbytes)
    return in_order and view.dtype.is_floating_point and not view.neg
