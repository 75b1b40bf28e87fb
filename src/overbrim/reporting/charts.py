"""Small charts as inline SVG."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from html import escape

_WIDTH, _HEIGHT = 860, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 16, 22, 40
_MAX_POINTS = 1500
COLOURS = ("#3b6fb6", "#e08a1e", "#3f9b6b", "#b8486a")


class _Axis:
    """A range of values, in exact fractions: in floats its width could overflow or round to 0."""

    def __init__(self, low: float, high: float, headroom: float = 0.0) -> None:
        self._low = Fraction(low)
        width = (Fraction(high) - self._low) * Fraction(1 + headroom)
        self._width = width or max(abs(self._low) / 20, Fraction(1))

    def position(self, value: float) -> float:
        """Return 0 at the axis's start, and 1 at its end."""
        return float((Fraction(value) - self._low) / self._width)

    def ticks(self, *, integers: bool = False) -> list[float]:
        rough = max(self._width / 5, Fraction(integers))
        exponent = math.floor(math.log10(rough.numerator) - math.log10(rough.denominator))
        power = Fraction(10) ** exponent
        step = next(n * power for n in (1, 2, 5, 10, 20) if n * power >= rough)
        high = min(self._low + self._width, Fraction(sys.float_info.max))
        counts = range(math.ceil(self._low / step), math.floor(high / step) + 1)
        return list(dict.fromkeys(float(n * step) for n in counts)) or [float(self._low)]


def legend(names: Sequence[str]) -> str:
    keys = (
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in zip(names, COLOURS, strict=False)
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def lines(
    xs: Sequence[float],
    series: Mapping[str, Sequence[float]],
    x_title: str,
    y_text: Callable[[float], str],
    *,
    from_zero: bool = True,
    labels: Sequence[tuple[float, str]] = (),
) -> str:
    """Plot each series against ``xs``, leaving out values that are not finite."""
    finite = [y for ys in series.values() for y in ys if math.isfinite(y)] or [0.0]
    shown = [0.0, *finite] if from_zero else finite
    x_axis, y_axis = _Axis(min(xs), max(xs)), _Axis(min(shown), max(shown), headroom=0.05)

    def x_at(x: float) -> float:
        return round(_LEFT + x_axis.position(x) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y_at(y: float) -> float:
        return round(_HEIGHT - _BOTTOM - y_axis.position(y) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = []
    for y in y_axis.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {y_at(y)}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y_at(y) + 4, y_text(y), "end"))
    for x in x_axis.ticks(integers=isinstance(xs[0], int)):
        parts.append(_text(x_at(x), _HEIGHT - _BOTTOM + 16, f"{x:g}", "middle"))
    parts.append(_text((_LEFT + _WIDTH) / 2, _HEIGHT - 4, x_title, "middle"))
    for x, label in labels:
        parts.append(f'<path class="grid" d="M{x_at(x)} {_TOP - 14}V{_HEIGHT - _BOTTOM}"/>')
        near_edge = x_at(x) > _WIDTH - 90
        parts.append(
            _text(x_at(x) + (-4 if near_edge else 4), 16, label, "end" if near_edge else "start")
        )
    for ys, colour in zip(series.values(), COLOURS, strict=False):
        pairs = [(x, y) for x, y in zip(xs, ys, strict=True) if math.isfinite(y)]
        stride = math.ceil(len(pairs) / _MAX_POINTS) or 1
        points = [f"{x_at(x)},{y_at(y)}" for x, y in pairs[::stride]]
        # The repeated point makes a lone value show as a dot.
        parts.append(f'<polyline stroke="{colour}" points="{" ".join(points + points[-1:])}"/>')
    chart = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'
    return chart + (legend(list(series)) if len(series) > 1 else "")


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def shares(parts: Mapping[str, float]) -> str:
    """One bar, divided in proportion."""
    total = sum(parts.values()) or 1.0
    cells = (
        f'<div style="width:{value / total:.2%};background:{colour}"></div>'
        for value, colour in zip(parts.values(), COLOURS, strict=False)
    )
    names = [
        f"{name}: {1000 * value:.1f} ms ({value / total:.0%})" for name, value in parts.items()
    ]
    return f'<div class="bar">{"".join(cells)}</div>{legend(names)}'
