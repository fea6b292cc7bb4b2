"""Generalized advantage estimation (Schulman et al., 2016)."""

from collections.abc import Sequence

from actors.bridge import Floats
from orchestrator.algorithm.episodes import Episode, discounted
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(episodes: Sequence[Episode], config: AlgorithmConfig) -> list[Floats]:
    """Not whitened, because these plus the values are also the critic's targets.

    A response that was cut has been scored as it stands, so its last action is terminal too.
    """
    surprises = []
    for episode in episodes:
        assert episode.values is not None
        surprise = episode.rewards - episode.values
        surprise[:-1] += config.gamma * episode.values[1:]
        surprises.append(surprise)
    return discounted(surprises, config.gamma * config.lam)
