"""The geometry of a chart, which the page draws as SVG. Loading matplotlib would add a second to every run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 250, 56, 464, 10, 212
_MOST_POINTS, _MOST_DOTS, _TICKS = 400, 30, 5


@dataclass(frozen=True)
class Series:
    run: int
    style: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    run: int
    style: str
    points: list[tuple[float, float]]

    @property
    def has_dots(self) -> bool:
        return len(self.points) <= _MOST_DOTS


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    across: list[tuple[float, str]]  # each tick's place and text
    up: list[tuple[float, str]]


def chart(title: str, series: Sequence[Series], text: Callable[[float], str], from_zero: bool) -> Chart | None:
    thinned = [(one, _thinned(np.array(one.points, float))) for one in series if one.points]
    if not thinned:
        return None
    every = np.concatenate([points for _, points in thinned])
    steps = [step for step in _ticks(0, every[:, 0].max()) if step <= every[:, 0].max() and step == int(step)]
    values = _ticks(min(0, every[:, 1].min()) if from_zero else every[:, 1].min(), every[:, 1].max())

    def x(step: float) -> float:
        return round(float(np.interp(step, (0, every[:, 0].max()), (LEFT, RIGHT))), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, (values[0], values[-1]), (BOTTOM, TOP))), 1)

    lines = [Line(one.run, one.style, [(x(step), y(value)) for step, value in points]) for one, points in thinned]
    return Chart(title, lines, [(x(step), f"{step:,.0f}") for step in steps], [(y(v), text(v)) for v in values])


def scatter(points: Sequence[tuple[float, float]]) -> Chart:
    """Draws the points with one scale on both axes."""
    ticks = _ticks(float(np.min(points)), float(np.max(points)))

    def place(value: float, ends: tuple[int, int]) -> float:
        return round(float(np.interp(value, (ticks[0], ticks[-1]), ends)), 1)

    dots = Line(0, "", [(place(x, (LEFT, RIGHT)), place(y, (BOTTOM, TOP))) for x, y in points])
    across, up = ([(place(tick, ends), f"{tick:.6g}") for tick in ticks] for ends in ((LEFT, RIGHT), (BOTTOM, TOP)))
    return Chart("", [dots], across, up)


def _thinned(points: np.ndarray) -> np.ndarray:
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])


def _ticks(low: float, high: float) -> list[float]:
    """Returns round numbers that span the two."""
    rough = (high - low or abs(high) / 10 or 1) / _TICKS
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough * 0.999)
    first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
    return [number * gap for number in range(first - (first == last), last + 1)]
