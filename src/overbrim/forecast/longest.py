"""Search for the longest sequence that a forecast says will fit."""

from __future__ import annotations

from collections.abc import Callable

from overbrim.errors import DoesNotFit
from overbrim.forecast.result import Forecast
from overbrim.planner.activation_profile import Profile, grown
from overbrim.planner.request import Request
from overbrim.planner.shortfall import least
from overbrim.planner.step import fits

_UNIT, _FIRST_TRY, _MOST_UNITS = 512, 1 << 17, 1 << 15
_NEAR_ENOUGH, _MOST_TRACES = 1.03, 8
Observer = Callable[[Request, Profile], None]


def longest_fitting(
    forecast_for: Callable[[int, Observer], Forecast], activations: str
) -> tuple[int, Forecast]:
    """Return a length that was traced and fits, with its forecast. Raise if none does.

    A trace is slow, so each one is scaled to find the next length to try.
    """
    length, best, too_long = _FIRST_TRY, None, _UNIT * _MOST_UNITS
    traced: list[tuple[Request, Profile]] = []
    for attempt in range(_MOST_TRACES, -1, -1):
        try:
            best = length, forecast_for(length, lambda *found: traced.append(found))
        except DoesNotFit:
            if best is None and length == _UNIT:
                raise
            too_long = length
        guess = min(_scaled(*traced[-1], length, activations), int(too_long / _NEAR_ENOUGH))
        length = max(_UNIT, guess - guess % _UNIT) if attempt > 1 or best else _UNIT
        if best is not None and length <= best[0] * _NEAR_ENOUGH:
            break
    assert best is not None
    return best


def _scaled(request: Request, profile: Profile, length: int, activations: str) -> int:
    """Scale a profile traced at ``length``, and return the longest length that would fit."""

    def overflows(units: int) -> bool:
        return not fits(request, grown(profile, units * _UNIT / length), activations)

    return _UNIT * ((least(overflows, 0, _MOST_UNITS) or _MOST_UNITS) - 1)
