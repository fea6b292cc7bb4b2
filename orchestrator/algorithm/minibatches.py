"""Splitting a step's samples into minibatches, and weighting their losses."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from actors.types.sample import Sample
from orchestrator.algorithm import seeds
from orchestrator.algorithm.lengths import max_actions
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.schema import TrainConfig

Minibatch = Mapping[int, float]
"""The weight of every token of each of its samples, by the sample's index."""


def of_step(batch: Sequence[Sample], config: TrainConfig, step: int) -> list[Minibatch]:
    random = seeds.generator(config.run.seed, seeds.Purpose.MINIBATCHES, step)
    lengths = [each.actions for each in batch]
    return list(split(lengths, config.algorithm, random, max_actions(config)))


def split(
    lengths: Sequence[int], config: AlgorithmConfig, random: np.random.Generator, constant: int = 1
) -> Iterator[Minibatch]:
    """Each minibatch of each epoch. The `constant` average counts that length for every sample."""
    for _ in range(config.epochs):
        order = random.permutation(len(lengths))
        for part in np.array_split(order, min(config.minibatches, len(lengths))):
            indices = sorted(part.tolist())  # Samples of one prompt stay side by side.
            if config.average == "token":
                yield dict.fromkeys(indices, 1 / sum(lengths[index] for index in indices))
            elif config.average == "sequence":
                yield {index: 1 / (lengths[index] * len(indices)) for index in indices}
            else:
                yield dict.fromkeys(indices, 1 / (constant * len(indices)))


def as_means(
    metrics: Mapping[str, float], batch: Sequence[Sample], minibatches: Sequence[Minibatch]
) -> dict[str, float]:
    """The constant average's weights add up to less than 1. The loss keeps that scale, but an
    entropy or a share would then rise and fall with the responses' length.
    """
    counts = [each.actions for each in batch]
    total = sum(weight * counts[index] for each in minibatches for index, weight in each.items())
    kept = ("loss", "grad_norm", "skipped_updates")
    return {k: v if k in kept else v * len(minibatches) / total for k, v in metrics.items()}
