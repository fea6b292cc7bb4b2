"""Sums and baselines over a batch, which has one array for each sample."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from actors.types.sample import Sample
from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats

S = TypeVar("S", Sample, Trajectory)


def discounted(sequences: Sequence[Floats], factor: float) -> list[Floats]:
    """For each position t, the sum of factor**k * sequence[t + k]."""
    table = np.zeros((len(sequences), max(map(len, sequences))), np.float32)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence)] = sequence
    by_time = np.ascontiguousarray(table.T)
    for t in range(len(by_time) - 2, -1, -1):
        by_time[t] += factor * by_time[t + 1]
    table = np.ascontiguousarray(by_time.T)
    return [row[: len(sequence)] for row, sequence in zip(table, sequences, strict=True)]


def floored(deviation: float) -> float:
    """So that the rounding errors of equal numbers are not blown up."""
    return max(deviation, 1e-4)


def tied(batch: Sequence[Sample | Trajectory]) -> bool:
    """Whether all have one reward. Their returns then differ by the KL and overlong penalties
    alone, and dividing by their deviation would make those full-sized, whatever their weights.
    """
    return all(math.isclose(each.reward, batch[0].reward, abs_tol=1e-9) for each in batch)


def groups(batch: Sequence[S]) -> list[list[S]]:
    by_group = defaultdict(list)
    for each in batch:
        by_group[each.key.step, each.key.group].append(each)
    return list(by_group.values())


def compared(
    batch: Sequence[Trajectory], compare: Callable[[Floats, list[Trajectory]], Floats]
) -> list[Floats]:
    """Give each action the advantage that `compare` finds among its group's total rewards.

    A sample whose companions were all dropped has nothing to be compared with, and gets zero.
    """
    found: dict[Trajectory, float] = {}
    for group in groups(batch):
        totals = np.array([each.token_rewards.sum() for each in group], np.float32)
        if np.ptp(totals) > 0:
            found.update(zip(group, compare(totals, group), strict=True))
    return [np.full_like(each.token_rewards, found.get(each, 0)) for each in batch]
