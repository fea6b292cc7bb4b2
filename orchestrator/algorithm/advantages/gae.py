"""Generalized advantage estimation (Schulman et al., 2016)."""

from collections.abc import Sequence

from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.returns import discounted
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    """Not whitened, because these plus the values are also the critic's targets.

    A response that was cut has been scored as it stands, so its last action is terminal too.
    """
    surprises = []
    for each in batch:
        assert each.values is not None
        surprise = each.token_rewards - each.values
        surprise[:-1] += config.gamma * each.values[1:]
        surprises.append(surprise)
    return discounted(surprises, config.gamma * config.lam)
