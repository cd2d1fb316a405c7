"""Charts as inline SVG. They use CSS classes, so the page's style sheet sets the colours."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from markupsafe import Markup

Point = tuple[float, float]

STYLES = ("trained", "truncated", "gained", "lost", "unanswered", "ink")
"""Lines that stand for runs, arms or sources take these colours in turn."""
_WIDTH, _LEFT, _RIGHT, _TOP, _BELOW = 360, 46, 14, 10, 40
_MOST_POINTS = 300
_MAP_CELLS = 24


@dataclass(frozen=True)
class Series:
    """One line of a chart. `style` is a CSS class."""

    label: str
    style: str
    points: Sequence[Point]
    band: Sequence[tuple[float, float]] = ()
    """A (low, high) pair for each point."""


@dataclass(frozen=True)
class Cross:
    """A point with an interval along each axis."""

    label: str
    centre: Point
    across: tuple[float, float] | None
    upright: tuple[float, float] | None
    filled: bool


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    legend: Sequence[tuple[str, str]] = ()
    """(label, style) pairs."""


@dataclass(frozen=True)
class _Axis:
    label: str
    fraction: Callable[[float], float]
    """Maps a value to its position along the axis, from 0 to 1."""
    ticks: Sequence[tuple[float, str]]


class _Canvas:
    def __init__(self, x: _Axis, y: _Axis, height: int) -> None:
        self._x, self._y, self._height = x, y, height
        self._parts: list[Markup] = []
        for value, label in y.ticks:
            self.add('<path class="grid" d="M{} {:.1f}H{}"/>', _LEFT, self.y(value), _WIDTH - _RIGHT)
            self._text(label, _LEFT - 6, f"{self.y(value) + 4:.1f}", "end")
        for value, label in x.ticks:
            self._text(label, f"{self.x(value):.1f}", height - _BELOW + 17)
        self._text(x.label, (_WIDTH + _LEFT - _RIGHT) / 2, height - 5)
        self.add(
            '<text transform="translate(11 {}) rotate(-90)" text-anchor="middle">{}</text>',
            (height + _TOP - _BELOW) / 2,
            y.label,
        )

    def x(self, value: float) -> float:
        return _LEFT + self._x.fraction(value) * (_WIDTH - _LEFT - _RIGHT)

    def y(self, value: float) -> float:
        return self._height - _BELOW - self._y.fraction(value) * (self._height - _TOP - _BELOW)

    def path(self, points: Iterable[Point]) -> str:
        return "M" + "L".join(f"{self.x(x):.1f} {self.y(y):.1f}" for x, y in points)

    def dot(self, style: str, centre: Point, radius: float, tip: str, kind: str = "dot") -> None:
        circle = '<circle class="{} {}" cx="{:.1f}" cy="{:.1f}" r="{:.1f}"><title>{}</title></circle>'
        self.add(circle, kind, style, self.x(centre[0]), self.y(centre[1]), radius, tip)

    def add(self, element: str, *values: object) -> None:
        self._parts.append(Markup(element).format(*values))

    def _text(self, text: str, x: object, y: object, anchor: str = "middle") -> None:
        self.add('<text x="{}" y="{}" text-anchor="{}">{}</text>', x, y, anchor, text)

    def svg(self, description: str) -> Markup:
        opening = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">').format(
            _WIDTH, self._height, description
        )
        return opening + Markup().join(self._parts) + Markup("</svg>")


def line_chart(
    title: str,
    series: Sequence[Series],
    *,
    x_label: str = "step",
    shares: bool = False,
    doubling: bool = False,
    height: int = 210,
) -> Chart | None:
    """Draw the series as lines, or return None if they have no points.

    `shares` shows values as percentages, and `doubling` makes the x axis logarithmic.
    """
    series = [
        Series(each.label, each.style, _thinned(each.points), each.band) for each in series if each.points
    ]
    if not series:
        return None
    xs = sorted({x for each in series for x, _ in each.points})
    ys = [y for each in series for y in (*(y for _, y in each.points), *(high for _, high in each.band))]
    form = _percent if shares else _figure
    x_axis = _doubling_axis(x_label, xs) if doubling else _step_axis(x_label, xs[0], xs[-1])
    canvas = _Canvas(x_axis, _value_axis(min(0, *ys), max(0, *ys), form), height)
    for each in series:
        if each.band:
            lows, highs = (
                [(x, bounds[side]) for (x, _), bounds in zip(each.points, each.band, strict=True)]
                for side in (0, 1)
            )
            canvas.add('<path class="band {}" d="{}Z"/>', each.style, canvas.path([*lows, *reversed(highs)]))
    for each in series:
        # Draw a two-point line dashed, because nothing is known about the path between the points.
        style = f"{each.style} fit" if len(each.points) == 2 else each.style
        canvas.add('<path class="line {}" d="{}"/>', style, canvas.path(each.points))
        if len(each.points) <= 30 and (len(xs) <= 60 or len(each.points) == 1):
            for x, y in each.points:
                tip = f"{each.label or title}, {x_label} {x:g}: {form(y)}"
                canvas.dot(each.style, (x, y), 2.6, tip)
    return Chart(title, canvas.svg(title), _legend(series))


def pass_at_k_chart(series: Sequence[Series], qualifier: str = "", height: int = 250) -> Chart | None:
    title = f"Problems solved within k samples{qualifier}"
    return line_chart(title, series, x_label="k", shares=True, doubling=True, height=height)


def trade_off(
    title: str, crosses: Mapping[tuple[str, str], Sequence[Cross]], x_label: str, y_label: str
) -> Chart:
    """Plot one share against another. A line joins the crosses of each (label, style) from left to right."""
    everything = [cross for each in crosses.values() for cross in each]
    xs = [x for cross in everything for x in cross.across or cross.centre[:1]]
    ys = [y for cross in everything for y in cross.upright or cross.centre[1:]]
    x_axis, y_axis = (
        replace(_value_axis(min(values) - 0.002, max(values) + 0.002, _percent), label=label)
        for values, label in ((xs, x_label), (ys, y_label))
    )
    canvas = _Canvas(x_axis, y_axis, 300)
    for (_, style), each in crosses.items():
        canvas.add(
            '<path class="line {}" d="{}"/>', style, canvas.path(sorted(cross.centre for cross in each))
        )
        for cross in each:
            x, y = cross.centre
            if cross.across and cross.upright:
                bars = canvas.path((end, y) for end in cross.across) + canvas.path(
                    (x, end) for end in cross.upright
                )
                canvas.add('<path class="bars {}" d="{}"/>', style, bars)
            tip = f"{cross.label}: {x_label} {_percent(x)}, {y_label} {_percent(y)}"
            canvas.dot(f"{style}{' hollow' * (not cross.filled)}", cross.centre, 3.2, tip)
    return Chart(title, canvas.svg(title), list(crosses))


def support_map(cells: Sequence[tuple[int, int, int]], k: int, beta: float | None) -> Chart:
    """Plot the problems by their successes before and after training.

    The axes are logarithmic, so zero successes gets a separate lane along each.
    """
    lane, first = 0.055, 0.17

    def fraction(successes: float) -> float:
        if successes < 1:
            return lane
        return first + (0.95 - first) * (math.log(successes) / math.log(k) if k > 1 else 0.5)

    def binned(successes: int) -> int:
        if k <= _MAP_CELLS or not successes:
            return successes
        cell = round(_MAP_CELLS * math.log(successes, k))
        return round(math.pow(k, cell / _MAP_CELLS))

    ticks = [(0.0, "0"), *_doubling_axis("", [min(2**power, k) for power in range(k.bit_length() + 1)]).ticks]
    canvas = _Canvas(
        _Axis(f"base: correct of {k:,}", fraction, ticks),
        _Axis(f"trained: correct of {k:,}", fraction, ticks),
        340,
    )
    left, bottom = canvas.x(0), canvas.y(0)
    canvas.add('<path class="lane gained" d="M{:.1f} {:.1f}V{:.1f}"/>', left, canvas.y(1), canvas.y(k))
    canvas.add('<path class="lane lost" d="M{:.1f} {:.1f}H{:.1f}"/>', canvas.x(1), bottom, canvas.x(k))
    canvas.add('<path class="guide" d="{}"/>', canvas.path([(1, 1), (k, k)]))
    legend = [("preserved", "trained"), ("gained", "gained"), ("lost", "lost"), ("never solved", "base")]
    if beta is not None:
        curve = [
            (x, k * x * math.exp(beta) / (x * math.exp(beta) + k - x))
            for x in (k ** (step / 60) for step in range(61))
        ]
        canvas.add(
            '<path class="line fit ink" d="{}"/>', canvas.path(point for point in curve if point[1] >= 1)
        )
        legend.append(("pure sharpening", "ink fit"))
    counts: Counter[tuple[int, int]] = Counter()
    for base, trained, problems in cells:
        counts[binned(base), binned(trained)] += problems
    unit = min(4.5, 15 / math.sqrt(max(counts.values())))
    for (base, trained), problems in counts.most_common():
        if base and trained:
            style = "trained"
        elif base:
            style = "lost"
        else:
            style = "gained" if trained else "base"
        tip = f"Problems with {'about ' * (k > _MAP_CELLS)}{base} correct before and {trained} after: {problems:,}"
        canvas.dot(style, (base, trained), max(1.8, unit * math.sqrt(problems)), tip, "bubble")
    return Chart("Problems by their successes; area is number", canvas.svg("Support map"), legend)


def _legend(series: Sequence[Series]) -> list[tuple[str, str]]:
    return list(dict.fromkeys((each.label, each.style) for each in series if each.label))


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Average consecutive points in equal bins, so that a long run's line has a bounded number of points."""
    size = math.ceil(len(points) / _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [
        (statistics.fmean(x for x, _ in each), statistics.fmean(y for _, y in each)) for each in stretches
    ]


def _round_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5 + 1e-9)


def _value_axis(low: float, high: float, form: Callable[[float], str]) -> _Axis:
    high = high if high - low > 1e-30 else low + 1
    step = _round_step(high - low)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    ticks = [(index * step, form(index * step)) for index in range(first, last + 1)]
    return _Axis("", lambda value: (value / step - first) / (last - first), ticks)


def _step_axis(label: str, low: float, high: float) -> _Axis:
    low, high = (0 if low <= high / 10 else low - 1), max(high, 1)
    step = max(1, round(_round_step(high - low)))
    ticks = [
        (float(value), _figure(value)) for value in range(math.ceil(low / step) * step, int(high) + 1, step)
    ]
    return _Axis(label, lambda value: (value - low) / (high - low), ticks)


def _doubling_axis(label: str, values: Sequence[float]) -> _Axis:
    last = max(values)

    def fraction(value: float) -> float:
        return 0.03 + 0.94 * math.log(value) / math.log(last) if last > 1 else 0.5

    shown = [
        value
        for value in sorted(set(values))[:: math.ceil(len(values) / 8)]
        if fraction(last) - fraction(value) > 0.1
    ]
    return _Axis(label, fraction, [(value, f"{value:g}") for value in (*shown, last)])


def _percent(value: float) -> str:
    return f"{100 * value:.3g}%"


def _figure(value: float) -> str:
    if 10_000 <= abs(value) < 1e6:
        return f"{value / 1000:.3g}k"
    return f"{value:.0f}" if 100 <= abs(value) < 10_000 else f"{value:.3g}".replace("e-0", "e-")


def points(rows: Iterable[Mapping[str, Any]], name: str) -> list[Point]:
    """Return the step and the value of each row that has a finite number under that name."""
    return [
        (row["step"], row[name])
        for row in rows
        if isinstance(row.get(name), int | float) and math.isfinite(row[name])
    ]
