"""Means and deviations of numbers that come one by one, or lie with several workers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Moments:
    count: float = 0
    mean: float = 0.0
    squares: float = 0.0
    """Of the distances from the mean, summed."""

    @staticmethod
    def of(arrays: Sequence[NDArray[Any]]) -> "Moments":
        """Of all their numbers."""
        if not (count := sum(map(len, arrays))):
            return Moments()
        numbers = np.concatenate(arrays, dtype=np.float64)
        return Moments(count, float(numbers.mean()), float(numbers.var()) * count)

    def __add__(self, other: "Moments") -> "Moments":
        """Of the numbers of both (Chan et al., 1979)."""
        if not (self.count and other.count):
            return self if self.count else other
        count, step = self.count + other.count, other.mean - self.mean
        between = step * step * self.count * other.count / count
        mean = self.mean + step * other.count / count
        return Moments(count, mean, self.squares + other.squares + between)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.count) if self.count else 0.0


Tally = Mapping[str, Moments]
"""By figure."""


def pooled(parts: Iterable[Tally]) -> dict[str, Moments]:
    whole = defaultdict[str, Moments](Moments)
    for part in parts:
        for name, moments in part.items():
            whole[name] += moments
    return dict(whole)
