"""Splitting a step's samples into minibatches, and weighting their losses."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from actors.types.trajectory import Trajectory
from orchestrator.algorithm import seeds
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.schema import TrainConfig

Minibatch = Mapping[int, float]
"""The weight of every token of each of its samples, by the sample's index."""


def of_step(batch: Sequence[Trajectory], config: TrainConfig, step: int) -> list[Minibatch]:
    random = seeds.generator(config.run.seed, seeds.Purpose.MINIBATCHES, step)
    return list(split([len(each.logprobs) for each in batch], config.algorithm, random))


def split(
    lengths: Sequence[int], config: AlgorithmConfig, random: np.random.Generator
) -> Iterator[Minibatch]:
    """Each minibatch of each epoch."""
    for _ in range(config.epochs):
        order = random.permutation(len(lengths))
        for part in np.array_split(order, min(config.minibatches, len(lengths))):
            indices = sorted(part.tolist())  # Samples of one prompt stay side by side.
            if config.loss_average == "token":
                yield dict.fromkeys(indices, 1 / sum(lengths[index] for index in indices))
            else:
                yield {index: 1 / (lengths[index] * len(indices)) for index in indices}
