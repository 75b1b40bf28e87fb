"""A Triton kernel that appends one token to a cache, and attends to it. See ``cache_table``."""

# Triton reads annotations as its own types, so kernels carry none but ``constexpr``.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from overbrim.kernels import cache_table

_KEYS, _VALUES = tl.constexpr(cache_table.KEYS), tl.constexpr(cache_table.VALUES)
_CAPACITY, _COUNT = tl.constexpr(cache_table.CAPACITY), tl.constexpr(cache_table.COUNT)
_MASK, _MASK_STRIDE = tl.constexpr(cache_table.MASK), tl.constexpr(cache_table.MASK_STRIDE)
# With fewer programs than this, each head's tokens are split among several.
_PROGRAMS, _MOST_SPLITS = 256, 32
_TILE_BYTES, _LEAST_SIDE, _MOST_TOKENS = 16 << 10, 16, 64
_LOWEST = tl.constexpr(-1e30)  # Unlike -inf, it gives no NaN where every key is hidden.


@triton.jit
def _attend(
    query, key, value, sinks, as_keys, as_values, as_bytes, entry, out, log_sums, window, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
    TOKENS: tl.constexpr, SPLITS: tl.constexpr, HAS_SINKS: tl.constexpr,
    KEY_BYTES: tl.constexpr, VALUE_BYTES: tl.constexpr,
):  # fmt: skip
    pair, split = tl.program_id(0).to(tl.int64), tl.program_id(1)  # A pair is a row's key head.
    capacity, count = tl.load(entry + _CAPACITY), tl.load(entry + _COUNT).to(tl.int32)
    keys = as_keys + tl.multiple_of(tl.load(entry + _KEYS) // KEY_BYTES, 16)
    values = as_values + tl.multiple_of(tl.load(entry + _VALUES) // VALUE_BYTES, 16)
    keys, values = keys + pair * capacity * KEY_SIZE, values + pair * capacity * VALUE_SIZE
    mask = as_bytes + tl.load(entry + _MASK) + pair // HEADS * tl.load(entry + _MASK_STRIDE)

    group, along_key = tl.arange(0, GROUP_TILE), tl.arange(0, KEY_TILE)
    along_value = tl.arange(0, VALUE_TILE)
    in_group, in_key, in_value = group < GROUP, along_key < KEY_SIZE, along_value < VALUE_SIZE
    heads = pair * GROUP + group
    at = heads[:, None] * KEY_SIZE + along_key[None, :]
    queries = tl.load(query + at, in_group[:, None] & in_key[None, :], other=0)

    # The first split stores the new token, and begins its softmax with that and the sink.
    new_key = tl.load(key + pair * KEY_SIZE + along_key, in_key, other=0)
    new_value = tl.load(value + pair * VALUE_SIZE + along_value, in_value, other=0)
    if split == 0:
        tl.store(keys + count * KEY_SIZE + along_key, new_key, in_key)
        tl.store(values + count * VALUE_SIZE + along_value, new_value, in_value)
    new_key, new_value = new_key.to(queries.dtype), new_value.to(queries.dtype)
    is_seen = (tl.load(mask + count) != 0) & (split == 0)
    score = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    top = tl.where(is_seen, score, _LOWEST)
    total = tl.zeros([GROUP_TILE], tl.float32)
    if HAS_SINKS:
        sink = tl.load(sinks + pair % HEADS * GROUP + group, in_group, other=0).to(tl.float32)
        top = tl.where(split == 0, tl.maximum(top, sink), top)
        total = tl.exp(tl.where(split == 0, sink - top, _LOWEST))
    weight = tl.exp(tl.where(is_seen, score - top, _LOWEST))
    total += weight
    summed = weight[:, None] * new_value.to(tl.float32)[None, :]

    first = tl.where(window > 0, tl.maximum(count + 1 - window, 0), 0)
    share = tl.cdiv(tl.cdiv(count - first, SPLITS), TOKENS) * TOKENS
    stop = tl.minimum(first + (split + 1) * share, count)
    for start in range(first + split * share, stop, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        inside = tokens < stop
        seen = tl.load(mask + tokens, inside, other=0) != 0
        at_keys = keys + tokens[:, None] * KEY_SIZE + along_key[None, :]
        at_values = values + tokens[:, None] * VALUE_SIZE + along_value[None, :]
        some_keys = tl.load(at_keys, inside[:, None] & in_key[None, :], other=0).to(queries.dtype)
        some_values = tl.load(at_values, inside[:, None] & in_value[None, :], other=0)
        scores = tl.dot(queries, tl.trans(some_keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, _LOWEST)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.where(seen[None, :], tl.exp(scores - higher[:, None]), 0)
        fading = tl.exp(top - higher)
        total, top = total * fading + tl.sum(weights, 1), higher
        weights, some_values = weights.to(queries.dtype), some_values.to(queries.dtype)
        more = tl.dot(weights, some_values, input_precision="ieee")
        summed = summed * fading[:, None] + more

    total = tl.where(total > 0, total, 1)
    heads += split * tl.num_programs(0) * GROUP
    at_out = out + heads[:, None] * VALUE_SIZE + along_value[None, :]
    tl.store(at_out, summed / total[:, None], in_group[:, None] & in_value[None, :])
    if SPLITS > 1:
        tl.store(log_sums + heads, top + tl.log(total), in_group)


def _tile(size: int) -> int:
    return max(_LEAST_SIDE, triton.next_power_of_2(size))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    entry: Tensor,
    window: int,
    scale: float,
) -> Tensor:
    """See ``kernels.decode_attention``."""
    (rows, heads), key_heads = query.shape[:2], key.size(1)
    group, key_size, value_size = heads // key_heads, key.size(-1), value.size(-1)
    splits = max(1, min(_PROGRAMS // (rows * key_heads), _MOST_SPLITS))
    dtype = query.dtype if splits == 1 else torch.float32
    out = value.new_empty(splits, rows, 1, heads, value_size, dtype=dtype)
    log_sums = value.new_empty(splits, rows, 1, heads, 1, dtype=torch.float32)
    tokens = _TILE_BYTES // (_tile(max(key_size, value_size)) * max(key.itemsize, value.itemsize))
    _attend[rows * key_heads, splits](
        *(query, key, value, query if sinks is None else sinks.contiguous()),
        *(table.view(kind) for kind in (key.dtype, value.dtype, torch.uint8)),
        *(entry, out, log_sums, window, scale),
        *(key_heads, group, key_size, value_size, _tile(group), _tile(key_size), _tile(value_size)),
        *(max(_LEAST_SIDE, min(tokens, _MOST_TOKENS)), splits, sinks is not None),
        *(key.itemsize, value.itemsize),
    )
    if splits == 1:
        return out[0]
    return (out * log_sums.softmax(0)).sum(0).to(query.dtype)
