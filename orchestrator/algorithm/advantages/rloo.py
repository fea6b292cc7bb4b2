"""REINFORCE with a leave-one-out baseline (Kool et al., 2019; Ahmadian et al., 2024)."""

from collections.abc import Sequence

from actors.bridge import Floats
from orchestrator.algorithm.episodes import Episode, compared
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(episodes: Sequence[Episode], config: AlgorithmConfig) -> list[Floats]:
    return compared(episodes, lambda totals: totals - (totals.sum() - totals) / (len(totals) - 1))
