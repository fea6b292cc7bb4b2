"""Group-relative advantages (Shao et al., 2024). Unscaled, they are Dr. GRPO's."""

from collections.abc import Sequence

from actors.bridge import Floats
from orchestrator.algorithm.episodes import Episode, compared, deviation
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(episodes: Sequence[Episode], config: AlgorithmConfig) -> list[Floats]:
    def compare(totals: Floats) -> Floats:
        scale = deviation(totals, ddof=1) if config.scale_by_std else 1.0
        return (totals - float(totals.mean())) / scale

    return compared(episodes, compare)
