"""Dealing a step's samples into minibatches, and weighting their losses."""

from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.config.algorithm import AlgorithmConfig


def split(
    lengths: Sequence[int], config: AlgorithmConfig, random: np.random.Generator
) -> Iterator[dict[int, float]]:
    """Each minibatch of each epoch, as the weight of every sample's tokens by its index."""
    for _ in range(config.epochs):
        order = random.permutation(len(lengths))
        for part in np.array_split(order, min(config.minibatches, len(lengths))):
            indices = sorted(part.tolist())  # Samples of one prompt stay side by side.
            if config.loss_average == "token":
                yield dict.fromkeys(indices, 1 / sum(lengths[index] for index in indices))
            else:
                yield {index: 1 / (lengths[index] * len(indices)) for index in indices}
