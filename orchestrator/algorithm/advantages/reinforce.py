"""REINFORCE++ (Hu, 2025): the reward still to come, whitened over the whole step."""

from collections.abc import Sequence

from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.returns import discounted, tied, whitened
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    returns = discounted([each.token_rewards for each in batch], config.gamma)
    # Discounting spreads even one reward over the positions, unless it is 0.
    flat = tied(batch) and (config.gamma == 1 or not batch[0].reward)
    return whitened(returns, scale=not flat)
