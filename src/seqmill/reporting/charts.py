"""Line charts, as coordinates for an SVG template.

Every run draws its report, and matplotlib would add seconds to each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

Point = tuple[float, float]

# These are the size of a picture, and the edges of the plot inside it, in SVG units.
WIDTH = 380
HEIGHT = 230
LEFT = 52
RIGHT = WIDTH - 16
TOP = 10
BOTTOM = HEIGHT - 38
# This is Okabe and Ito's palette, whose colours the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# When the colours run out, they come again in the next of these styles, by CSS's name and SVG's.
DASHES = {"solid": "none", "dashed": "7 3", "dotted": "2 2"}
_MAX_POINTS = 300  # A longer line is averaged down to this many points.
_MAX_DOTS = 40  # A line with more points is drawn without a dot on each.


class Line(NamedTuple):
    """One series to plot, in the units of its data."""

    label: str
    colour: int  # This is an index into `COLOURS`, which wraps around.
    points: list[Point]
    faint: bool = False


class DrawnLine(NamedTuple):
    """One series of a chart, in SVG coordinates."""

    label: str
    colour: str
    dashes: str  # This is a key of `DASHES`.
    faint: bool
    path: str  # This is the `points` attribute of a polyline.
    dots: list[tuple[float, float, str]]  # Each has its x, its y and the text to show on hovering.


@dataclass(frozen=True)
class Chart:
    """A chart that is ready for the template. A tick or a mark is a coordinate and its text."""

    title: str
    unit: str  # This is the label of the x axis.
    lines: list[DrawnLine]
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
    """Lay out a line chart, or return None if no line has a point.

    `unit` labels the x axis, and `marks` are x values to draw a vertical line at, each with its
    text. With `from_zero`, the y axis includes 0.
    """
    lines = [line._replace(points=_downsample(line.points)) for line in lines if line.points]
    if not lines:
        return None
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    x_ticks = _choose_ticks(0, max(xs))
    y_ticks = _choose_ticks(min(0, *ys) if from_zero else min(ys), max(ys))

    def svg_x(x: float) -> float:
        """Return the horizontal SVG coordinate of a value."""
        return round(LEFT + (RIGHT - LEFT) * x / x_ticks[-1], 1)

    def svg_y(y: float) -> float:
        """Return the vertical SVG coordinate of a value."""
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    def draw(line: Line) -> DrawnLine:
        """Return a line's SVG path and colour, with labelled dots if it has few points."""
        dots = [
            (svg_x(x), svg_y(y), f"{format_number(y)} at {format_number(x)} {unit}")
            for x, y in line.points
        ]
        path = " ".join(f"{x},{y}" for x, y, _ in dots)
        has_dots = len(dots) == 1 or (len(dots) <= _MAX_DOTS and not line.faint)
        colour, dashes = pick_colour(line.colour), pick_dashes(line.colour)
        return DrawnLine(line.label, colour, dashes, line.faint, path, dots if has_dots else [])

    return Chart(
        title=title,
        unit=unit,
        lines=[draw(line) for line in lines],
        x_ticks=[(svg_x(x), _format_tick(x)) for x in x_ticks],
        y_ticks=[(svg_y(y), _format_tick(y)) for y in y_ticks],
        marks=[(svg_x(x), text) for x, text in marks if x <= x_ticks[-1]],
    )


def pick_colour(index: int) -> str:
    """Return the CSS colour of the series or run with this index."""
    return COLOURS[index % len(COLOURS)]


def pick_dashes(index: int) -> str:
    """Return the CSS style of the line of the series or run with this index."""
    return list(DASHES)[index // len(COLOURS) % len(DASHES)]


def format_number(value: float) -> str:
    """Format a value to four significant digits, or from 1,000 up as a whole number."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _format_tick(value: float) -> str:
    """Format the label of a tick, with a suffix for large values, as in `20k` or `15M`."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if 10 * size <= abs(value) < 1e9:
            return f"{value / size:g}{suffix}"
    return f"{value:.5g}"


def _choose_ticks(low: float, high: float) -> list[float]:
    """Return a few evenly spaced round values that enclose the range from `low` to `high`."""
    low = max(low, -1e300)
    high = min(high, 1e300)
    # A range of next to nothing is widened, so that its ticks have distinct labels.
    if high - low <= max(abs(high) * 1e-4, 1e-300):
        if abs(high) > 1e-200:
            low -= abs(low) / 10
            high += abs(high) / 10
        else:
            low, high = 0, 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    steps = (multiple * power for multiple in (1, 2, 5, 10))
    step = next(step for step in steps if (high - low) / step <= 5.001)
    return [i * step for i in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _downsample(points: list[Point]) -> list[Point]:
    """Average neighbouring points, so that a page stays small however long its run."""
    size = math.ceil(len(points) / _MAX_POINTS)
    means = []
    for start in range(0, len(points), size):
        xs, ys = zip(*points[start : start + size], strict=True)
        means.append((fmean(xs), fmean(ys)))
    return means
