"""Small charts as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

_WIDTH, _HEIGHT = 860, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 16, 22, 40
_MOST_POINTS = 1500
COLOURS = ("#3b6fb6", "#e08a1e", "#3f9b6b", "#b8486a")


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    rough = max((high - low) / 5, whole)
    power = 10 ** math.floor(math.log10(rough))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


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
    notes: Sequence[tuple[float, str]] = (),
) -> str:
    """Plot each series against ``xs``, leaving out values that are not finite."""
    finite = [y for ys in series.values() for y in ys if math.isfinite(y)] or [0.0]
    low, high = 0.0 if from_zero else min(finite), max(finite)
    high += 0.05 * (high - low) or 1.0
    first, last = min(xs), max(xs) if max(xs) > min(xs) else min(xs) + 1

    def x_at(x: float) -> float:
        return round(_LEFT + (x - first) / (last - first) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y_at(y: float) -> float:
        return round(_HEIGHT - _BOTTOM - (y - low) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = []
    for y in _ticks(low, high):
        parts.append(f'<path class="grid" d="M{_LEFT} {y_at(y)}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y_at(y) + 4, y_text(y), "end"))
    for x in _ticks(first, last, whole=isinstance(first, int)):
        parts.append(_text(x_at(x), _HEIGHT - _BOTTOM + 16, f"{x:g}", "middle"))
    parts.append(_text((_LEFT + _WIDTH) / 2, _HEIGHT - 4, x_title, "middle"))
    for x, note in notes:
        parts.append(f'<path class="grid" d="M{x_at(x)} {_TOP - 14}V{_HEIGHT - _BOTTOM}"/>')
        near_edge = x_at(x) > _WIDTH - 90
        parts.append(
            _text(x_at(x) + (-4 if near_edge else 4), 16, note, "end" if near_edge else "start")
        )
    stride = math.ceil(len(xs) / _MOST_POINTS)
    for ys, colour in zip(series.values(), COLOURS, strict=False):
        pairs = list(zip(xs, ys, strict=True))[::stride]
        points = [f"{x_at(x)},{y_at(y)}" for x, y in pairs if math.isfinite(y)]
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
