"""Search for the longest sequence that a forecast says will fit."""

from __future__ import annotations

from collections.abc import Callable

from overbrim.errors import DoesNotFit
from overbrim.forecast.result import Forecast

_SHORTEST, _FIRST_TRY, _LONGEST = 128, 1 << 15, 1 << 24
# Each forecast traces the model, so the answer is a multiple of this share of a power of two.
_HALVINGS = 4


def longest_fitting(forecast_for: Callable[[int], Forecast]) -> tuple[int, Forecast]:
    """Return a length within 7% of the longest, and its forecast. Raise if none fits."""
    found: dict[int, Forecast] = {}

    def fits(length: int) -> bool:
        try:
            found[length] = found.get(length) or forecast_for(length)
        except DoesNotFit:
            if length <= _SHORTEST:
                raise
        return length in found

    length = _FIRST_TRY
    if fits(length):
        while length < _LONGEST and fits(2 * length):
            length *= 2
    else:
        while not fits(length := length // 2):
            pass
    for stride in [length >> halving for halving in range(1, _HALVINGS + 1)]:
        length += stride * fits(length + stride)
    return length, found[length]
