"""Loaders that copy a file's codes and scales into ``Codec``'s blocks, with no second rounding.

They take lazy tensors, check their shapes at once, and later read one matrix of a stack at a time.
Tensors that do not fit each other raise ``ValueError``.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overbrim.chunks.quantized import PartReader, QuantizedLoader
from overbrim.errors import Unsupported
from overbrim.integrations.pretrained_files import read_part
from overbrim.kernels.quantized import INT4_GROUP_NUMELS, SCALE_DTYPES, Codec, int4_kind
from overbrim.lazy import compute

Index = tuple[int, ...]  # of one matrix in a stack; empty for a lone matrix
_SCALE_NAMES = {dtype: name for name, dtype in SCALE_DTYPES.items() if dtype.itemsize > 1}


class Int4Matrix(NamedTuple):
    """An (out, in) matrix in 4-bit integers. A weight is ``(code - 8 - zero point) * scale``."""

    words: Tensor  # int32, with eight codes of a row in each, the first in the lowest bits
    scales: Tensor  # (out, groups)
    zeros: Tensor | None  # like the scales


def unpack_nibbles(words: Tensor) -> Tensor:
    """Return the 4-bit fields of int32 words as uint8, lowest first along the last dimension."""
    raw = words.flatten().view(torch.uint8)
    return torch.stack([raw & 15, raw >> 4], -1).view(*words.shape[:-1], -1)


def expect(tensor: Tensor, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    """Raise unless a tensor has this shape and, if any are given, one of these dtypes."""
    if tensor.shape != shape or (dtypes and tensor.dtype not in dtypes):
        wanted = " ".join([*map(str, dtypes[:1]), str(list(shape))])
        raise ValueError(f"{tensor.dtype} {list(tensor.shape)} in place of {wanted}")


def _indices(shape: tuple[int, ...]) -> Iterator[Index]:
    return itertools.product(*map(range, shape[:-2]))


def _reader(
    codec: Codec, shape: tuple[int, ...], pack: Callable[[Index], Tensor]
) -> PartReader | None:
    """Return a reader of every matrix's blocks, unless a block would span two matrices."""
    if len(shape) > 2 and math.prod(shape[-2:]) % codec.block_numel:
        return None
    return lambda: map(pack, _indices(shape))


def _stacked(
    shape: tuple[int, ...], matrix: Callable[[Index], Tensor], dtype: torch.dtype = torch.float32
) -> Callable[[], Tensor]:
    def read_values() -> Tensor:
        values = torch.empty(shape, dtype=dtype, device="cpu")
        for index in _indices(shape):
            values[index] = matrix(index)
        return values

    return read_values


def _by_codec(
    codec: Codec, shape: tuple[int, ...], pack: Callable[[Index], Tensor], dtype: torch.dtype
) -> QuantizedLoader:
    """Return the loader of matrices whose values are those of their blocks."""

    def matrix(index: Index) -> Tensor:
        return codec.values(pack(index), dtype)[: math.prod(shape[-2:])].view(shape[-2:])

    read_values = _stacked(shape, matrix, dtype)
    return QuantizedLoader(codec, shape, read_values, _reader(codec, shape, pack), dtype=dtype)


def bitsandbytes_4bit(
    name: str, state: Mapping[str, Any], take: Callable[[str], Tensor]
) -> QuantizedLoader:
    """``take`` gives the tensor whose name has this ending."""
    codec, shape, size = Codec(state["quant_type"]), tuple(state["shape"]), state["blocksize"]
    packed, absmax, levels = map(take, ("", ".absmax", ".quant_map"))
    numel, expected = math.prod(shape), codec.levels(torch.device("cpu"))
    if size % codec.block_numel or not torch.allclose(compute(levels), expected, atol=1e-4):
        raise Unsupported(f"{name} has blocks of {size}, or levels of its own")
    if packed.nbytes != -(-numel // 2) or absmax.numel() != -(-numel // size):
        raise ValueError(f"sizes other than those of a matrix of shape {shape}")
    nested = None
    if "nested_blocksize" in state:  # The scales are quantized in their turn.
        tensors = take(".nested_absmax"), take(".nested_quant_map")
        nested = *tensors, state["nested_blocksize"], state["nested_offset"]

    def pack() -> Tensor:
        scales = compute(absmax)
        if nested is not None:
            outer = compute(nested[0]).repeat_interleave(nested[2])[: len(scales)]
            scales = compute(nested[1])[scales.long()] * outer + nested[3]
        scales = scales.float().repeat_interleave(size // codec.block_numel)
        return codec.pack(compute(packed), scales[: -(-numel // codec.block_numel)])

    def read_values() -> Tensor:
        return codec.values(pack(), torch.float32)[:numel].view(shape).clone()

    return QuantizedLoader(codec, shape, read_values, lambda: iter([pack()]))


def eight_bit(
    codes: Tensor, scales: Tensor, tile: tuple[int, ...], factor: float = 1
) -> QuantizedLoader:
    """Each tile of a matrix has one scale. ``tile`` is the usual one, if the scales fit it."""
    shape, codec = tuple(codes.shape), Codec("int8" if codes.dtype == torch.int8 else "fp8")
    if scales.dtype == torch.uint8:
        scales = scales.view(SCALE_DTYPES["e8m0"])
    if codes.dtype not in (torch.int8, torch.float8_e4m3fn) or not scales.is_floating_point():
        raise Unsupported(f"Its weights are {codes.dtype} times {scales.dtype}")
    tile = _fitting_tile(shape, tuple(scales.shape), tile)
    scales = scales.reshape(*shape[:-2], *_grid(shape, tile))

    def read(index: Index, steps: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return a matrix's codes, and the scale of every so many rows and columns."""
        rows, columns = (torch.arange(0, shape[d], steps[d]) // tile[d] for d in (-2, -1))
        grid = read_part(scales[index]).float() * factor
        return read_part(codes[index]), grid.index_select(0, rows).index_select(1, columns)

    def matrix(index: Index) -> Tensor:
        levels, each = read(index, (1, 1))
        return each.mul_(levels.float())

    def pack(index: Index) -> Tensor:
        return codec.pack(*read(index, (1, codec.block_numel)))

    def pack_transposed(index: Index) -> Tensor:
        return codec.pack(*(each.T for each in read(index, (codec.block_numel, 1))))

    readers = [
        None
        if math.gcd(shape[dim], tile[dim]) % codec.block_numel
        else _reader(codec, shape, function)
        for dim, function in ((-1, pack), (-2, pack_transposed))
    ]
    return QuantizedLoader(codec, shape, _stacked(shape, matrix), readers[0], readers[1])


def _grid(shape: tuple[int, ...], tile: tuple[int, ...]) -> tuple[int, int]:
    return -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1])


def _fitting_tile(
    shape: tuple[int, ...], scales: tuple[int, ...], usual: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the rows and columns that each scale covers."""
    *stack, rows, columns = shape
    if len(scales) == len(shape):
        even = rows // math.gcd(rows, scales[-2]), columns // math.gcd(columns, scales[-1])
        fitting = (each for each in (usual, even) if (*stack, *_grid(shape, each)) == scales)
    else:
        tiles, count = ((rows, columns), (1, columns), usual), math.prod(scales)
        fitting = (each for each in tiles if math.prod((*stack, *_grid(shape, each))) == count)
    if (tile := next(fitting, None)) is None:
        raise ValueError(f"scales of shape {list(scales)} for weights of shape {list(shape)}")
    return tile


def mxfp4(codes: Tensor, scales: Tensor, *, transpose: bool = False) -> QuantizedLoader:
    """``codes`` are (..., out, in / 2) bytes. With ``transpose``, the values are (..., in, out)."""
    *stack, rows, groups = scales.shape
    expect(codes, (*stack, rows, 16 * groups), torch.uint8, torch.int8)
    expect(scales, scales.shape, torch.uint8, SCALE_DTYPES["e8m0"])
    shape = (*stack, 32 * groups, rows) if transpose else (*stack, rows, 32 * groups)
    codec = Codec.for_transposed("mxfp4", *shape[-2:]) if transpose else Codec("mxfp4")
    if transpose and codec.width == 1:
        raise Unsupported(f"Its MXFP4 experts have {rows} outputs, which is no multiple of 4")

    def pack(index: Index) -> Tensor:
        words = read_part(codes[index]).view(torch.int32)
        exponents = read_part(scales[index]).view(torch.uint8)
        if transpose:  # In three dimensions, torch copies a transpose on all its threads.
            return codec.pack(words.T.unflatten(0, (groups, 4)), exponents.T)
        return codec.pack(words, exponents)

    return _by_codec(codec, shape, pack, torch.bfloat16)  # It holds every MXFP4 value.


def nvfp4(codes: Tensor, scales: Tensor, factor: Tensor, *, divides: bool) -> QuantizedLoader:
    """``factor`` multiplies or divides all the scales: one for each matrix, or one for all."""
    *stack, rows, groups = scales.shape
    expect(codes, (*stack, rows, 8 * groups), torch.uint8)
    expect(scales, scales.shape, SCALE_DTYPES["e4m3"])
    if factor.numel() not in (1, math.prod(stack)):
        raise ValueError(f"{factor.numel()} global scales for weights of shape {list(codes.shape)}")
    codec = Codec("nvfp4")

    def pack(index: Index) -> Tensor:
        factors = torch.ones(2, dtype=torch.float32, device="cpu")
        factors[int(divides)] = (
            compute(factor).flatten().expand(math.prod(stack)).view(stack)[index]
        )
        return codec.pack(read_part(codes[index]), read_part(scales[index]), factors=factors)

    return _by_codec(codec, (*stack, rows, 16 * groups), pack, torch.float32)


def int4_codec(group_numel: int, scales: torch.dtype, zeros: bool) -> Codec | None:
    """Return the codec with the largest groups that divide these, whose scales it repeats."""
    sizes = (numel for numel in INT4_GROUP_NUMELS if group_numel % numel == 0)
    size = next(sizes, None)
    return None if size is None else Codec(int4_kind(size, _SCALE_NAMES[scales], zeros))


def int4(
    shape: tuple[int, ...],
    read: Callable[[Index], Int4Matrix],
    scales: Tensor,
    group_of: Tensor | None,
    *,
    zeros: bool,
) -> QuantizedLoader:
    """``group_of`` gives each column's group, if the file says. By default they are equal runs."""
    columns, groups = shape[-1], scales.numel() // math.prod(shape[:-1])
    expect(scales, scales.shape, *_SCALE_NAMES)
    group_numel, in_runs = columns // groups, columns % groups == 0
    if group_of is not None:
        expect(group_of, (columns,))
        order = compute(group_of).long()
        if order.min() < 0 or order.max() >= groups:
            raise ValueError(f"a g_idx that names other groups than the {groups} with scales")
        in_runs = in_runs and torch.equal(order, _runs(columns, group_numel))
    elif not in_runs:
        raise Unsupported(f"Its rows of {columns} weights are not {groups} whole groups")
    codec = int4_codec(group_numel, scales.dtype, zeros) if in_runs else None

    def matrix(index: Index) -> Tensor:
        found = read(index)
        order = _runs(columns, group_numel) if group_of is None else compute(group_of).long()
        levels = unpack_nibbles(found.words)[:, :columns].float().sub_(8)
        if found.zeros is not None:
            levels -= found.zeros[:, order]
        return levels.mul_(found.scales[:, order])

    def pack(codec: Codec, index: Index) -> Tensor:
        words, *by_group = read(index)
        repeats = group_numel // codec.format.group_numel
        each = [None if one is None else one.repeat_interleave(repeats, 1) for one in by_group]
        return codec.pack(words, *each)  # type: ignore[arg-type]

    if codec is None:  # The codec then only names the format.
        named = Codec(int4_kind(INT4_GROUP_NUMELS[-1], _SCALE_NAMES[scales.dtype], zeros))
        return QuantizedLoader(named, shape, _stacked(shape, matrix), None)
    reader = _reader(codec, shape, functools.partial(pack, codec))
    return QuantizedLoader(codec, shape, _stacked(shape, matrix), reader)


def _runs(columns: int, group_numel: int) -> Tensor:
    return torch.arange(columns, device="cpu") // group_numel
