"""Randomness as a function of the run's seed, so that layout and resuming do not change it."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    SAMPLING = 0
    MINIBATCHES = 1
    EVALUATION = 2


def generator(seed: int, purpose: Purpose, step: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, step])
