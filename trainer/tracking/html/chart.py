"""The geometry of a chart, which the page draws as SVG. Loading matplotlib would add a second to every run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 250, 56, 464, 10, 212
_MOST_POINTS, _MOST_DOTS, _TICKS = 400, 30, 5
_OUTLYING, _TOP_OF_A_CUT_CHART = 10, 1.5  # as multiples of a usual line's peak


@dataclass(frozen=True)
class Series:
    colour: int | None
    label: str
    style: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    colour: int | None
    label: str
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
    unit: str = ""  # of the horizontal axis
    is_cut: bool = False  # some values lie above its top


def chart(
    title: str, series: Sequence[Series], text: Callable[[float], str], from_zero: bool, unit: str, is_loss: bool
) -> Chart | None:
    """`unit` names the horizontal axis. A loss that diverges is cut off, or it would flatten the others."""
    thinned = [(one, _thinned(np.array(one.points, float))) for one in series if one.points]
    runs = len({one.label for one, _ in thinned})
    if runs < 2 and all(len(points) < 2 for _, points in thinned):  # a lone value is no curve
        return None
    every = np.concatenate([points for _, points in thinned])
    steps = [step for step in _ticks(0, every[:, 0].max()) if step <= every[:, 0].max()]
    steps = [step for step in steps if step == int(step) or unit != "step"]
    highest = every[:, 1].max()
    if is_loss and runs > 1:
        usual = median_low(points[:, 1].max() for _, points in thinned)
        highest = _TOP_OF_A_CUT_CHART * usual if highest > _OUTLYING * usual > 0 else highest
    values = _ticks(min(0, every[:, 1].min()) if from_zero else every[:, 1].min(), highest)

    def x(step: float) -> float:
        return round(float(np.interp(step, (0, every[:, 0].max()), (LEFT, RIGHT))), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, (values[0], values[-1]), (BOTTOM, TOP))), 1)

    lines = [Line(one.colour, one.label, one.style, [(x(at), y(value)) for at, value in own]) for one, own in thinned]
    across, up = [(x(step), f"{step:,.10g}") for step in steps], [(y(value), text(value)) for value in values]
    return Chart(title, lines, across, up, unit, is_cut=bool(every[:, 1].max() > max(highest, values[-1])))


def scatter(points: Sequence[tuple[float, float]]) -> Chart:
    """Draws the points with one scale on both axes."""
    ticks = _ticks(float(np.min(points)), float(np.max(points)))

    def place(value: float, ends: tuple[int, int]) -> float:
        return round(float(np.interp(value, (ticks[0], ticks[-1]), ends)), 1)

    dots = Line(0, "", "", [(place(x, (LEFT, RIGHT)), place(y, (BOTTOM, TOP))) for x, y in points])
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
