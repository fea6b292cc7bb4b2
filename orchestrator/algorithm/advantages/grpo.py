"""Group-relative advantages (Shao et al., 2024). Unscaled, they are Dr. GRPO's."""

from collections.abc import Sequence

from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.returns import compared, floored, tied
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    def compare(totals: Floats, group: list[Trajectory]) -> Floats:
        deviation = floored(float(totals.std(dtype=float, ddof=1)))
        scale = deviation if config.scale_by_std and not tied(group) else 1.0
        return (totals - float(totals.mean())) / scale

    return compared(batch, compare)
