"""How long a sample is and may be, for the overlong penalty and the constant-length average."""

from collections.abc import Sequence

from actors.types.trajectory import Trajectory
from orchestrator.config.schema import TrainConfig


def max_actions(config: TrainConfig) -> int:
    """The most that one sample may have."""
    return config.rollout.max_new_tokens


def action_counts(batch: Sequence[Trajectory]) -> list[int]:
    return [len(each.logprobs) for each in batch]


def overlong_penalties(batch: Sequence[Trajectory], config: TrainConfig) -> list[float]:
    """DAPO's: from zero where the buffer begins, in a line to the whole weight at the limit."""
    penalty = config.algorithm.overlong_penalty
    assert penalty is not None
    free = max_actions(config) - penalty.buffer
    shares = ((count - free) / penalty.buffer for count in action_counts(batch))
    return [penalty.weight * min(max(share, 0.0), 1.0) for share in shares]
