"""A response as reinforcement learning sees it, and sums over batches of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from actors.bridge import Floats


@dataclass(frozen=True, slots=True, eq=False)
class Episode:
    rewards: Floats
    """[actions]"""
    values: Floats | None = None
    """[actions] The critic's estimate before each action."""
    prompt: int = 0
    """The same for samples of the same prompt."""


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


def whitened(sequences: Sequence[Floats]) -> list[Floats]:
    """Mean 0 and deviation 1 over all positions together."""
    everything = np.concatenate(sequences)
    mean, scale = float(everything.mean(dtype=np.float64)), deviation(everything)
    return [(sequence - mean) / scale for sequence in sequences]


def deviation(numbers: Floats, ddof: int = 0) -> float:
    """With a floor, so that the rounding errors of equal numbers are not blown up."""
    return max(float(numbers.std(dtype=np.float64, ddof=ddof)), 1e-4)


def compared(episodes: Sequence[Episode], compare: Callable[[Floats], Floats]) -> list[Floats]:
    """Give each action the advantage that `compare` finds among its prompt's total rewards.

    A sample whose companions were all dropped has nothing to be compared with, and gets zero.
    """
    by_prompt = defaultdict(list)
    for index, episode in enumerate(episodes):
        by_prompt[episode.prompt].append(index)
    totals = np.array([episode.rewards.sum() for episode in episodes], np.float32)
    found = np.zeros_like(totals)
    for indices in by_prompt.values():
        if np.ptp(totals[indices]) > 0:
            found[indices] = compare(totals[indices])
    return [np.full_like(e.rewards, each) for e, each in zip(episodes, found, strict=True)]
