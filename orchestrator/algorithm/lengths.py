"""How long a sample is and may be, for the overlong penalty and the constant-length average."""

import sys
from collections.abc import Sequence

from actors.types.sample import Sample
from orchestrator.config.schema import TrainConfig


def max_actions(config: TrainConfig) -> int:
    """The most that one sample may have."""
    most, environment = config.rollout.max_new_tokens, config.environment
    if environment is None:
        return most
    return min(most * environment.max_turns, environment.max_tokens or sys.maxsize)


def overlong_penalties(batch: Sequence[Sample], config: TrainConfig) -> list[float]:
    """DAPO's: from zero where the buffer begins, in a line to the whole weight at the limit.

    That limit is a turn's, so an episode pays for its longest one.
    """
    penalty = config.algorithm.overlong_penalty
    assert penalty is not None
    free = config.rollout.max_new_tokens - penalty.buffer
    shares = ((max(each.turn_lengths) - free) / penalty.buffer for each in batch)
    return [penalty.weight * min(max(share, 0.0), 1.0) for share in shares]
