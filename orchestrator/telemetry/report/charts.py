"""Turn curves into SVG coordinates. A chart's size does not grow with the run's length."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]
"""[points, 2] x and y, in drawing order."""

_MOST_POINTS = 200
_FEW_POINTS = 15
_SHARES = re.compile(
    r"(eval/)?accuracy|eval/(by/.*/)?pass@\d+|response/(truncated|tied)|\w+/\w*_fraction"
    r"|bridge/noncanonical|rollout/staleness/\d+|idle/.+"
)
_NOISE = 1e-5
"""Sums in fp32 of terms near 1 that cancel, as in GRPO's loss, stay below this."""
_EXACT = re.compile(r"(\w+/)?lr|kl/coef|(eval/(by/.*/)?)?reward(/.+)?")
"""Settings and scores, which are no such sums and may have any scale."""


@dataclass(frozen=True)
class Axis:
    """Maps values to pixels."""

    low: float
    high: float
    start: float
    end: float
    whole: bool = False
    """Whether ticks must be whole numbers."""

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(float(self.start + share * (self.end - self.start)), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """(pixel, label) at a few round values."""
        rough = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        gap = max(gap, 1) if self.whole else gap
        counts = range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)
        style = ",.0f" if self.whole else ".5g"
        return [(self.place(count * gap), format(count * gap, style)) for count in counts]


@dataclass(frozen=True)
class Trace:
    """One run's part of a chart, in pixels."""

    run: int
    trend: str
    """Polyline of the moving mean."""
    band: str
    """Polygon round every raw value, and its standard error."""
    dots: list[tuple[float, float]]
    last: float


@dataclass(frozen=True)
class Mark:
    """A place on the axis of steps at which a run's settings changed."""

    run: int
    step: float
    text: str


@dataclass(frozen=True)
class Chart:
    WIDTH: ClassVar = 380
    HEIGHT: ClassVar = 200

    key: str
    title: str
    note: str
    x_label: str
    x: Axis
    y: Axis
    traces: list[Trace]
    marks: Sequence[Mark] = ()


def draw(
    key: str,
    title: str,
    note: str,
    runs: Mapping[int, Points],
    against: str | None = None,
    errors: Mapping[int, Sequence[float]] | None = None,
) -> Chart:
    """Plot each run's points over steps, or as a path `against` another metric.

    `errors` has each run's standard error at each of its points.
    """
    share = bool(_SHARES.fullmatch(key))
    bounds = {}
    for run, points in runs.items():
        error = np.array(errors[run] if errors else 0)
        edges = np.column_stack([points[:, 1] - error, points[:, 1] + error])
        bounds[run] = np.column_stack([points[:, 0], edges.clip(0, 1) if share else edges])
    everything = np.concatenate(list(bounds.values()))
    x = Axis(*_extent(everything[:, 0], 0.02), 48, Chart.WIDTH - 14, whole=against is None)
    low, high = (0, 1) if share else _extent(everything[:, 1:], 0.06)
    y = Axis(low, high, Chart.HEIGHT - 32, 6)

    def pixels(points: Iterable[Iterable[float]]) -> list[tuple[float, float]]:
        return [(x.place(across), y.place(up)) for across, up in points]

    def polyline(points: Iterable[Iterable[float]]) -> str:
        return " ".join(f"{across},{up}" for across, up in pixels(points))

    traces = []
    for run, points in runs.items():
        buckets = np.array_split(points, min(len(points), _MOST_POINTS))
        means = np.array([bucket.mean(axis=0) for bucket in buckets])
        trend = _moving_mean(means) if _is_smoothed(key, len(points)) else means
        if against:
            band, dots = "", means
        else:
            trend = np.column_stack([means[:, 0], trend[:, 1]])
            band = polyline(_envelope(np.array_split(bounds[run], len(buckets))))
            dots = trend if len(points) <= _FEW_POINTS else trend[:0]
        _, last = ends(key, points[:, 1].tolist())
        traces.append(Trace(run, polyline(trend), band, pixels(dots), last))
    return Chart(key, title, note, against or "step", x, y, traces)


def is_noise(key: str, values: Iterable[float]) -> bool:
    """The curve would be zero throughout, but for rounding."""
    exact = _EXACT.fullmatch(key) or _SHARES.fullmatch(key)
    return 0 < max(map(abs, values)) < (1e-12 if exact else _NOISE)


def ends(key: str, values: Sequence[float]) -> tuple[float, float]:
    """Where a curve starts and ends: a mean over five steps, if the curve is a smoothed one."""
    steps = 5 if _is_smoothed(key, len(values)) else 1
    return fmean(values[:steps]), fmean(values[-steps:])


def _is_smoothed(key: str, points: int) -> bool:
    """An evaluation is already a mean over many fixed prompts."""
    return points > _FEW_POINTS and not key.startswith("eval/")


def _extent(values: NDArray[np.float64], margin: float) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-12):
        room = abs(high) / 2 if abs(high) > 1e-12 else 1.0
    else:
        room = (high - low) * margin
    return low - room, high + room


def _moving_mean(points: Points, reach: int = 2) -> Points:
    windows = (points[max(n - reach, 0) : n + reach + 1] for n in range(len(points)))
    return np.array([window.mean(axis=0) for window in windows])


def _envelope(buckets: list[NDArray[np.float64]]) -> list[tuple[float, float]]:
    """Along the highs and back along the lows, so that a one-step spike is never averaged away.

    A bucket is [points, 3]: x, low and high.
    """
    highs = [(bucket[:, 0].mean(), bucket[:, 2].max()) for bucket in buckets]
    lows = [(bucket[:, 0].mean(), bucket[:, 1].min()) for bucket in buckets]
    return highs + lows[::-1]
