"""Randomness as a function of the run's seed, so that layout and resuming do not change it."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import xxhash

from actors.types.trajectory import Key, Request
from actors.types.transcript import Row


class Purpose(IntEnum):
    SAMPLING = 0
    MINIBATCHES = 1
    EVALUATION = 2


def generator(seed: int, purpose: Purpose, step: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, step])


def requests(
    rows: Sequence[Row], each: int, seed: int, step: int, first: int = 0
) -> list[list[Request]]:
    """One group for each row, numbered from `first`. Step 0 is for evaluation."""
    purpose = Purpose.SAMPLING if step else Purpose.EVALUATION
    bits = np.random.PCG64([seed, purpose, step]).advance(first * each)
    drawn = np.random.Generator(bits).integers(2**62, size=(len(rows), each)).tolist()
    return [
        [Request(Key(step, group, sample), row, own) for sample, own in enumerate(seeds)]
        for group, (row, seeds) in enumerate(zip(rows, drawn, strict=True), first)
    ]


def of_turn(seed: int, turn: int) -> int:
    """From an episode's seed."""
    return xxhash.xxh3_64_intdigest(str(turn).encode(), seed) >> 2
