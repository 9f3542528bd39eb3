"""A chart's geometry, for SVG. Its words stay text, so the browser sets them in any script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from topwork.service.report.document import Axis, Chart, Point, Series

WIDTH, HEIGHT = 360, 250
LEFT, RIGHT, TOP, BOTTOM = 56, 344, 12, 208
MARKERS = (
    "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0",
    "m-3-3h6v6h-6z",
    "m0-4l4 7h-8z",
    "m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z",
    "m0 4l4-7h-8z",
    "m-1-4h2v3h3v2h-3v3h-2v-3h-3v-2h3z",
    "m-3-4l7 4l-7 4z",
    "m3-4l-7 4l7 4z",
    "m-4-4h8l-8 8h8z",
)
"""Each colour has its own shape too, for readers and printers that cannot tell colours apart."""
SPECK = "m-1.8 0a1.8 1.8 0 1 0 3.6 0a1.8 1.8 0 1 0-3.6 0"
RING = "m-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0"
MAX_LARGE_DOTS = 250
LINE_HEIGHT = 11


@dataclass(frozen=True)
class Scale:
    axis: Axis
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], axis: Axis, start: float, end: float) -> Self:
        values = [_logarithm(value) if axis.is_log else value for value in values]
        low, high = min(values), max(values)
        margin = 0.06 * (high - low) or 0.05 * abs(high) or 0.5
        return cls(axis, low - margin, high + margin, start, end)

    def __call__(self, value: float) -> float:
        value = _logarithm(value) if self.axis.is_log else value
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> dict[float, str]:
        span = self.high - self.low
        if self.axis.is_log and span > 1:
            powers = range(math.floor(self.low), math.ceil(self.high) + 1, math.ceil(span / 5))
            values = [step * 10.0**power for power in powers for step in (1, 3)[: 1 + (span < 2.5)]]
        else:
            low, high = (10**end if self.axis.is_log else end for end in (self.low, self.high))
            unit = 10.0 ** math.floor(math.log10((high - low) / 5))
            step = unit * next(n for n in (1, 2, 5, 10) if (high - low) / (n * unit) <= 5.5)
            values = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
        first, last = sorted([self.start, self.end])
        possible = (value for value in values if not (self.axis.is_share and value > 1.001))
        return {self(each): self._name(each) for each in possible if first <= self(each) <= last}

    def _name(self, value: float) -> str:
        if self.axis.is_share:
            return f"{100 * value:.8g}%"
        for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
            if abs(value) >= size:
                return f"{value / size:.10g}{suffix}"
        return f"{round(value, 15):z.10g}"


class Stroke(NamedTuple):
    series: Series
    tone: int
    line: str
    marks: str
    marker: str
    label: Point | None


class Drawing(NamedTuple):
    x: Scale
    y: Scale
    strokes: list[Stroke]


def drawn(chart: Chart) -> Drawing:
    xs, ys = zip(*(point for series in chart.series for point in series.points), strict=True)
    x = Scale.over(xs, chart.x or Axis(""), LEFT if chart.y else TOP, RIGHT)
    y = Scale.over(ys, chart.y or Axis(""), BOTTOM if chart.x else HEIGHT - TOP, TOP)
    named = (series for series in chart.series if series.style == "named dots")
    labels = _name_places({s.name: (x(s.points[0][0]), y(s.points[0][1])) for s in named})
    strokes = []
    for number, series in enumerate(chart.series):
        places, tone = [(x(a), y(b)) for a, b in series.points], number % len(MARKERS)
        marker = RING if series.style == "ring" else MARKERS[tone]
        shape = SPECK if len(places) > MAX_LARGE_DOTS else marker
        has_line = series.style in ("line", "marked line", "guide")
        has_marks = series.style not in ("line", "guide")
        line = "M" + "L".join(f"{a} {b}" for a, b in places) if has_line else ""
        marks = "".join(f"M{a} {b}{shape}" for a, b in places) if has_marks else ""
        strokes.append(Stroke(series, tone, line, marks, marker, labels.get(series.name)))
    return Drawing(x, y, strokes)


def _name_places(dots: dict[str, Point]) -> dict[str, Point]:
    """Each name's middle: beside its dot, towards the centre, and below any name in its way."""
    places: dict[str, Point] = {}
    for name, (x, y) in sorted(dots.items(), key=lambda dot: dot[1][1]):
        x += math.copysign(9 + 3 * len(name), WIDTH / 2 - x)
        above = [b + LINE_HEIGHT for a, b in places.values() if abs(a - x) < 3 * LINE_HEIGHT]
        places[name] = round(x, 1), max([y + 4, *above])
    return places


def _logarithm(value: float) -> float:
    return math.log10(max(value, 1e-12))
