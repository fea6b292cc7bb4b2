"""REINFORCE++ (Hu, 2025): the reward still to come, whitened over the whole step."""

from collections.abc import Sequence

from actors.types.sample import Sample
from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.returns import discounted, tied
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    """Not yet whitened."""
    return discounted([each.token_rewards for each in batch], config.gamma)


def is_flat(step: Sequence[Sample | Trajectory], config: AlgorithmConfig) -> bool:
    """Only penalties tell the step's actions apart, so whitening must not scale them."""
    # Discounting spreads even one reward over the positions, unless it is 0.
    return tied(step) and (config.gamma == 1 or not step[0].reward)
