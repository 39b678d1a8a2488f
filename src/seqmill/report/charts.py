"""Line charts, as coordinates for an SVG template.

Every run draws its report, and matplotlib would add seconds to each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

Point = tuple[float, float]
WIDTH, HEIGHT = 380, 230
LEFT, RIGHT, TOP, BOTTOM = 52, WIDTH - 16, 10, HEIGHT - 38
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MOST_POINTS, _MOST_DOTS = 300, 40


class Line(NamedTuple):
    label: str
    colour: int
    points: list[Point]
    faint: bool = False


class Drawn(NamedTuple):
    label: str
    colour: str
    faint: bool
    path: str
    dots: list[tuple[float, float, str]]  # With the values, to show on hovering.


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str  # Of the x axis.
    lines: list[Drawn]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]]


def chart(
    title: str,
    lines: Sequence[Line],
    unit: str = "updates",
    marks: Sequence[tuple[float, str]] = (),
    from_zero: bool = False,
) -> Chart | None:
    """None if there is nothing to draw. `marks` are places on the x axis, with their meaning."""
    if not (lines := [x._replace(points=_thinned(x.points)) for x in lines if x.points]):
        return None
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    across, up = _ticks(0, max(xs)), _ticks(min(0, *ys) if from_zero else min(ys), max(ys))

    def left(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / across[-1], 1)

    def top(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - up[0]) / (up[-1] - up[0]), 1)

    def drawn(line: Line) -> Drawn:
        dots = [(left(x), top(y), f"{number(y)} at {number(x)} {unit}") for x, y in line.points]
        path = " ".join(f"{x},{y}" for x, y, _ in dots)
        dotted = len(dots) == 1 or (len(dots) <= _MOST_DOTS and not line.faint)
        return Drawn(line.label, colour(line.colour), line.faint, path, dots if dotted else [])

    return Chart(
        title,
        unit,
        [*map(drawn, lines)],
        [(left(x), _tick(x)) for x in across],
        [(top(y), _tick(y)) for y in up],
        [(left(x), text) for x, text in marks if x <= across[-1]],
    )


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _tick(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if 10 * size <= abs(value) < 1e9:
            return f"{value / size:g}{letter}"
    return f"{value:.5g}"


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose a range."""
    low, high = max(low, -1e300), min(high, 1e300)
    if high - low <= max(abs(high) * 1e-4, 1e-300):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-200 else (0, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(x * power for x in (1, 2, 5, 10) if (high - low) / (x * power) <= 5.001)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _thinned(points: list[Point]) -> list[Point]:
    """Means of neighbours, so that a page stays small however long its run."""
    size = -(-len(points) // _MOST_POINTS)
    groups = (zip(*points[n : n + size], strict=True) for n in range(0, len(points), size))
    return [(fmean(xs), fmean(ys)) for xs, ys in groups]
