"""Splitting a step's samples into minibatches, and weighting their losses."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from orchestrator.config.algorithm import AlgorithmConfig

Minibatch = Mapping[int, float]
"""The weight of every token of each of its samples, by the sample's index."""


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
