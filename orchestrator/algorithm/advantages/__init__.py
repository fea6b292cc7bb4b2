"""Advantage estimators: one module each, with a function `estimate`."""

from collections.abc import Sequence

from actors.bridge import Floats
from orchestrator.algorithm.advantages import gae, grpo, reinforce, rloo
from orchestrator.algorithm.episodes import Episode
from orchestrator.config.algorithm import AlgorithmConfig

_ESTIMATORS = {"gae": gae, "grpo": grpo, "rloo": rloo, "reinforce++": reinforce}


def estimate(episodes: Sequence[Episode], config: AlgorithmConfig) -> list[Floats]:
    """[actions] for each episode."""
    advantages: list[Floats] = _ESTIMATORS[config.advantage].estimate(episodes, config)
    return advantages
