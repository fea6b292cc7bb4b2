"""REINFORCE with a leave-one-out baseline (Kool et al., 2019; Ahmadian et al., 2024)."""

from collections.abc import Sequence

from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.returns import compared
from orchestrator.config.algorithm import AlgorithmConfig


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    return compared(batch, lambda totals, _: totals - (totals.sum() - totals) / (len(totals) - 1))
