"""The Triton kernels that ``recurrence`` launches.

See Note [The chunked recurrence] in ``recurrence_torch``. The state and all sums are fp32. The
decay's gradient sums terms that nearly cancel, so the matmuls that lead to it take fp32 operands as
TF32, or in two 16-bit parts.
"""

# Triton reads annotations as its own types, so kernels carry none but ``constexpr``.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from overbrim.kernels.recurrence_torch import CHUNK

_CHUNK, _LEVELS = tl.constexpr(CHUNK), tl.constexpr(CHUNK.bit_length() - 1)
# One compiled kernel serves every batch, and so does the check of it.
_jit = triton.jit(do_not_specialize=["length", "heads", "groups"])


@triton.jit
def _locate(row_head, chunk, length, heads, groups):
    """Index a chunk's tokens in the batch, its heads and its groups. Also say which exist."""
    places = chunk * _CHUNK + tl.arange(0, _CHUNK)
    tokens, head = row_head // heads * length + places, row_head % heads
    return (
        tokens,
        tokens * heads + head,
        tokens * groups + head // (heads // groups),
        places < length,
    )


@triton.jit
def _load(matrix, rows, inside, columns, WIDTH: tl.constexpr):
    mask = inside[:, None] & (columns < WIDTH)[None, :]
    return tl.load(matrix + rows[:, None] * WIDTH + columns[None, :], mask, 0.0)


@triton.jit
def _store(matrix, rows, inside, columns, WIDTH: tl.constexpr, values):
    mask = inside[:, None] & (columns < WIDTH)[None, :]
    tl.store(matrix + rows[:, None] * WIDTH + columns[None, :], values, mask)


@triton.jit
def _square(squares, index):
    places = tl.arange(0, _CHUNK)
    return squares + index * _CHUNK * _CHUNK + places[:, None] * _CHUNK + places[None, :]


@triton.jit
def _precise_dot(left, right, total):
    """Add ``left @ right`` to ``total``. One of them is fp32, and is split in two 16-bit parts."""
    if left.dtype == tl.float32:
        high = left.to(right.dtype)
        total = tl.dot((left - high).to(right.dtype), right, tl.dot(high, right, total))
    else:
        high = right.to(left.dtype)
        total = tl.dot(left, (right - high).to(left.dtype), tl.dot(left, high, total))
    return total


@triton.jit
def _tf32(x):
    """Round to the nearest TF32. A matmul would truncate, and such errors all have one sign."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def _factors(factors, index):
    """Return a chunk's incoming and outgoing decays, its beta, and its state's decay."""
    first = factors + index * 3 * _CHUNK
    at = first + tl.arange(0, _CHUNK)
    return tl.load(at), tl.load(at + _CHUNK), tl.load(at + 2 * _CHUNK), tl.load(first + _CHUNK - 1)


@triton.jit
def _positions(positions, tokens, inside):
    """Padding continues the last sequence, and leaves its state as it is."""
    real = tl.minimum(tokens, tl.max(tl.where(inside, tokens, 0)))
    return tl.load(positions + real) + (tokens - real).to(tl.int32)


@triton.jit
def _decay(totals, position):
    places = tl.arange(0, _CHUNK)
    distance = places[:, None] - places[None, :]
    reaches = (distance >= 0) & (distance <= position[:, None])
    return tl.exp(tl.where(reaches, totals[:, None] - totals[None, :], -float("inf")))


@triton.jit
def _invert(system):
    """Invert the identity plus a strict lower triangle, in diagonal blocks that double in size.

    The delta rule's keys have a bounded norm, so fp16 holds every entry, more exactly than bf16.
    """
    places = tl.arange(0, _CHUNK)
    apart = places[:, None] ^ places[None, :]  # Its top bit is the level at which the two join.
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -system, 0.0))
    for level in range(1, _LEVELS):
        joining, blocks = tl.where(apart >> level == 1, system, 0.0), inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, joining.to(tl.float16)).to(tl.float16), blocks)
    return inverse


@_jit
def prepare(
    q, k, g, beta, positions, factors, scores, inverses, scale, length, heads, groups,
    KEYS: tl.constexpr, KEY_BLOCK: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """For one chunk of one head, compute all that does not depend on the state."""
    index, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, _CHUNK)
    tokens, at, shared, inside = _locate(index // chunks, index % chunks, length, heads, groups)
    places, keys = tl.arange(0, _CHUNK), tl.arange(0, KEY_BLOCK)
    totals, rate = tl.cumsum(tl.load(g + at, inside, 0.0), 0), tl.load(beta + at, inside, 0.0)
    position = _positions(positions, tokens, inside)
    decay = _decay(totals, position)
    own = factors + index * 3 * _CHUNK + places
    tl.store(own, tl.where(position > places, tl.exp(totals), 0.0))
    tl.store(own + _CHUNK, tl.sum(tl.where(places[:, None] == _CHUNK - 1, decay, 0.0), 0))
    tl.store(own + 2 * _CHUNK, rate)
    query, key = _load(q, shared, inside, keys, KEYS), _load(k, shared, inside, keys, KEYS)
    tl.store(_square(scores, index), scale * decay * tl.dot(query, tl.trans(key)))
    if DELTA:
        system = rate[:, None] * decay * tl.dot(key, tl.trans(key))
        inverse = _invert(tl.where(places[:, None] > places[None, :], system, 0.0))
        tl.store(_square(inverses, index), _tf32(inverse))


@_jit
def scan(
    q, k, v, factors, scores, inverses, out, states, scale, length, heads, groups,
    KEYS: tl.constexpr, KEY_BLOCK: tl.constexpr, DELTA: tl.constexpr,
    VALUES: tl.constexpr, VALUE_BLOCK: tl.constexpr, FOR_BACKWARD: tl.constexpr,
):  # fmt: skip
    """Carry some columns of one head's state along a row. Store the outputs and the last state.

    ``FOR_BACKWARD`` stores the updates, and the state before each chunk, in their place.
    """
    row_head, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, _CHUNK)
    keys, values = (
        tl.arange(0, KEY_BLOCK),
        tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK),
    )
    state = tl.zeros((KEY_BLOCK, VALUE_BLOCK), tl.float32)
    half: tl.constexpr = v.dtype.element_ty
    for chunk in range(chunks):
        index, before = row_head * chunks + chunk, state.to(half)
        _, at, shared, inside = _locate(row_head, chunk, length, heads, groups)
        incoming, outgoing, rate, carried = _factors(factors, index)
        key = _load(k, shared, inside, keys, KEYS)
        update = _load(v, at, inside, values, VALUES).to(tl.float32)
        if DELTA:
            update = rate[:, None] * (update - incoming[:, None] * tl.dot(key, before))
            update = tl.dot(tl.load(_square(inverses, index)), _tf32(update))
        else:
            update *= rate[:, None]
        if FOR_BACKWARD:
            _store(states, index * KEYS + keys, keys < KEYS, values, VALUES, _tf32(state))
            _store(out, at, inside, values, VALUES, _tf32(update))
        else:
            read = scale * incoming[:, None] * tl.dot(_load(q, shared, inside, keys, KEYS), before)
            read = _precise_dot(tl.load(_square(scores, index)), update.to(half), read)
            _store(out, at, inside, values, VALUES, read)
        state = _precise_dot(tl.trans(key), outgoing[:, None] * update, carried * state)
    if not FOR_BACKWARD:
        _store(states, row_head * KEYS + keys, keys < KEYS, values, VALUES, state)


@_jit
def scan_back(
    q, k, d_out, d_last, factors, scores, inverses, d_writes, d_states,
    scale, length, heads, groups,
    KEYS: tl.constexpr, KEY_BLOCK: tl.constexpr, DELTA: tl.constexpr,
    VALUES: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Carry the state's gradient back along a row. Store it, and that of what each token writes."""
    row_head, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, _CHUNK)
    keys, values = (
        tl.arange(0, KEY_BLOCK),
        tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK),
    )
    d_state = _load(d_last, row_head * KEYS + keys, keys < KEYS, values, VALUES)
    half: tl.constexpr = d_out.dtype.element_ty
    for step in range(chunks):
        chunk = chunks - 1 - step
        index, after = row_head * chunks + chunk, d_state.to(half)
        _, at, shared, inside = _locate(row_head, chunk, length, heads, groups)
        incoming, outgoing, rate, carried = _factors(factors, index)
        query, key = _load(q, shared, inside, keys, KEYS), _load(k, shared, inside, keys, KEYS)
        d_read = _load(d_out, at, inside, values, VALUES)
        _store(d_states, index * KEYS + keys, keys < KEYS, values, VALUES, _tf32(d_state))
        d_write = outgoing[:, None] * tl.dot(key, after)
        d_write = _precise_dot(tl.trans(tl.load(_square(scores, index))), d_read, d_write)
        d_read = scale * incoming[:, None] * d_read
        d_state = _precise_dot(tl.trans(query), d_read, carried * d_state)
        if DELTA:
            d_write = tl.dot(tl.trans(tl.load(_square(inverses, index))), _tf32(d_write))
            d_recalled = (-(incoming * rate)[:, None] * d_write).to(half)
            d_state = tl.dot(tl.trans(key), d_recalled, d_state)
        _store(d_writes, at, inside, values, VALUES, _tf32(d_write))


@_jit
def gradients(
    q, k, v, g, positions, factors, updates, states, d_out, d_writes, d_states,
    dq, dk, dv, dg, d_beta, scale, length, heads, groups,
    KEYS: tl.constexpr, KEY_BLOCK: tl.constexpr, DELTA: tl.constexpr,
    VALUES: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute the inputs' gradients for one chunk of one head. Each head has its own dq and dk."""
    index, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, _CHUNK)
    tokens, at, shared, inside = _locate(index // chunks, index % chunks, length, heads, groups)
    places = tl.arange(0, _CHUNK)
    earlier = places[:, None] > places[None, :]
    incoming, outgoing, rate, carried = _factors(factors, index)

    # Within the chunk.
    d_scores, d_system = (
        tl.zeros((_CHUNK, _CHUNK), tl.float32),
        tl.zeros((_CHUNK, _CHUNK), tl.float32),
    )
    d_rate = tl.zeros((_CHUNK,), tl.float32)
    for first in range(0, VALUES, VALUE_BLOCK):
        values = first + tl.arange(0, VALUE_BLOCK)
        update = tl.trans(_load(updates, at, inside, values, VALUES))
        d_write = _load(d_writes, at, inside, values, VALUES)
        d_scores = tl.dot(_load(d_out, at, inside, values, VALUES).to(tl.float32), update, d_scores)
        if DELTA:
            d_system = tl.dot(d_write, update, d_system)
        d_rate += tl.sum(d_write * _load(v, at, inside, values, VALUES), 1)
        _store(dv, at, inside, values, VALUES, rate[:, None] * d_write)
    scores, overlaps = (
        tl.zeros((_CHUNK, _CHUNK), tl.float32),
        tl.zeros((_CHUNK, _CHUNK), tl.float32),
    )
    for first in range(0, KEYS, KEY_BLOCK):
        keys = first + tl.arange(0, KEY_BLOCK)
        key = _load(k, shared, inside, keys, KEYS)
        scores = tl.dot(_load(q, shared, inside, keys, KEYS), tl.trans(key), scores)
        if DELTA:
            overlaps = tl.dot(key, tl.trans(key), overlaps)
    totals = tl.cumsum(tl.load(g + at, inside, 0.0), 0)
    decay = _decay(totals, _positions(positions, tokens, inside))
    d_scores *= scale * decay
    d_decay = d_scores * scores
    if DELTA:
        d_system = tl.where(earlier, -d_system * decay, 0.0)
        d_rate += tl.sum(d_system * overlaps, 1)
        d_system *= rate[:, None]
        d_decay += d_system * overlaps
        d_overlaps = (d_system + tl.trans(d_system)).to(v.dtype.element_ty)
    # A token's g is in each decay that spans the token. No two terms cancel, so one sequence
    # leaves no rounding error in the gradients of another.
    spans = tl.dot(tl.where(earlier, 0.0, 1.0), _tf32(d_decay))
    d_gate = tl.sum(tl.where(earlier, spans, 0.0), 1)

    # Through the states before and after the chunk.
    d_incoming, d_outgoing = tl.zeros((_CHUNK,), tl.float32), tl.zeros((_CHUNK,), tl.float32)
    d_carried = tl.zeros((KEY_BLOCK,), tl.float32)
    for first_key in range(0, KEYS, KEY_BLOCK):
        keys = first_key + tl.arange(0, KEY_BLOCK)
        d_query = tl.zeros((_CHUNK, KEY_BLOCK), tl.float32)
        d_key, recalled = tl.zeros_like(d_query), tl.zeros_like(d_query)
        for first in range(0, VALUES, VALUE_BLOCK):
            values = first + tl.arange(0, VALUE_BLOCK)
            state = _load(states, index * KEYS + keys, keys < KEYS, values, VALUES)
            d_state = _load(d_states, index * KEYS + keys, keys < KEYS, values, VALUES)
            d_carried += tl.sum(state * d_state, 1)
            d_read = _load(d_out, at, inside, values, VALUES).to(tl.float32)
            d_query = tl.dot(d_read, tl.trans(state), d_query)
            d_key = tl.dot(_load(updates, at, inside, values, VALUES), tl.trans(d_state), d_key)
            if DELTA:
                d_write = _load(d_writes, at, inside, values, VALUES)
                recalled = tl.dot(d_write, tl.trans(state), recalled)
        query, key = _load(q, shared, inside, keys, KEYS), _load(k, shared, inside, keys, KEYS)
        d_query *= scale * incoming[:, None]
        d_key *= outgoing[:, None]
        d_incoming += tl.sum(d_query * query, 1)
        d_outgoing += tl.sum(d_key * key, 1)
        _store(dq, at, inside, keys, KEYS, _precise_dot(d_scores, key, d_query))
        if DELTA:
            d_recall = incoming * tl.sum(recalled * key, 1)
            d_rate -= d_recall
            d_incoming -= rate * d_recall
            d_key = tl.dot(d_overlaps, key, d_key - (incoming * rate)[:, None] * recalled)
        _store(dk, at, inside, keys, KEYS, _precise_dot(tl.trans(d_scores), query, d_key))
    d_gate += tl.sum(tl.where(earlier, d_outgoing[None, :], d_incoming[None, :]), 1)
    tl.store(dg + at, d_gate + carried * tl.sum(d_carried), inside)
    tl.store(d_beta + at, d_rate, inside)
