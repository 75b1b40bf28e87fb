"""Jumps the CPU's Mersenne Twister ahead in milliseconds, however far.

Its words obey a linear recurrence over GF(2). So the word n places on is the XOR of the words at
the places whose coefficients are set in ``t**n`` modulo the recurrence's polynomial. Polynomials
are Python integers here, with bit i the coefficient of ``t**i``.
"""

import functools

import numpy as np
import torch
from torch import Tensor

STATE_WORDS = 624
_DEGREE, _LAG, _TWIST = 19937, 397, 0x9908B0DF
# In torch's state the words follow a 24-byte header, each in 8 bytes.
_WORDS_AT = slice(24, 24 + 8 * STATE_WORDS)


def jumped(state: Tensor, rounds: int) -> Tensor:
    """A CPU generator's state after another ``rounds * STATE_WORDS`` 32-bit draws."""
    raw = state.numpy().copy()
    words = raw[_WORDS_AT].view(np.uint64)
    distance = rounds * STATE_WORDS
    if distance <= _DEGREE:
        words[:] = _extended(words, distance + STATE_WORDS)[distance:]
        return torch.from_numpy(raw)
    # Start from the second word: 31 bits of the first are no part of the recurrence.
    sequence = _extended(words, _DEGREE + STATE_WORDS)[1:]
    windows = np.lib.stride_tricks.sliding_window_view(sequence, STATE_WORDS)
    words[:] = 0
    for places in np.array_split(_places(distance - 1), 32):
        words ^= np.bitwise_xor.reduce(windows[places])
    return torch.from_numpy(raw)


def _extended(words: np.ndarray, count: int) -> np.ndarray:
    stride = STATE_WORDS - _LAG  # So many new words depend on old ones only.
    sequence = np.empty(count + stride, dtype=np.uint32)
    sequence[:STATE_WORDS] = words
    for start in range(0, count - STATE_WORDS, stride):
        old = sequence[start:]
        mixed = (old[:stride] & 0x80000000) | (old[1 : stride + 1] & 0x7FFFFFFF)
        twisted = (mixed >> 1) ^ ((mixed & 1) * np.uint32(_TWIST))
        old[STATE_WORDS : STATE_WORDS + stride] = old[_LAG:STATE_WORDS] ^ twisted
    return sequence[:count]


@functools.lru_cache(maxsize=64)
def _places(exponent: int) -> np.ndarray:
    """The terms of ``t**exponent`` modulo the polynomial."""
    lower_terms = _polynomial_terms()[:-1]
    power = 1
    for bit in f"{exponent:b}":
        power = int(f"{power:b}", 4) << int(bit)  # Squaring spreads the bits apart.
        while (length := power.bit_length()) > _DEGREE:
            # Folding no more than the gap below the leading term never refills what it clears.
            cut = max(_DEGREE, length - (_DEGREE - lower_terms[-1]))
            top, folded = power >> cut, 0
            for term in lower_terms:
                folded ^= top << term
            power ^= (top << cut) ^ (folded << (cut - _DEGREE))
    return np.array(_terms(power))


@functools.cache
def _polynomial_terms() -> list[int]:
    """The recurrence's polynomial, found by Berlekamp and Massey's method from one bit of it."""
    sequence = _extended(np.arange(1, STATE_WORDS + 1), 2 * _DEGREE + 1)[1:]
    current, previous, length, gap, seen = 1, 1, 0, 1, 0
    for index, bit in enumerate((sequence & 1).tolist()):
        seen = seen << 1 | bit
        if (current & seen).bit_count() & 1:
            corrected = current ^ (previous << gap)
            if 2 * length <= index:
                previous, length, gap = current, index + 1 - length, 0
            current = corrected
        gap += 1
    assert length == _DEGREE
    return sorted(_DEGREE - term for term in _terms(current))


def _terms(polynomial: int) -> list[int]:
    return [place for place, bit in enumerate(reversed(f"{polynomial:b}")) if bit == "1"]
