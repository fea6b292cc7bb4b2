"""REINFORCE++ (Hu, 2025): the reward still to come, whitened over the whole step."""

from collections.abc import Sequence

from actors.bridge import Floats
from orchestrator.algorithm.episodes import Episode, discounted, whitened
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(episodes: Sequence[Episode], config: AlgorithmConfig) -> list[Floats]:
    return whitened(discounted([episode.rewards for episode in episodes], config.gamma))
