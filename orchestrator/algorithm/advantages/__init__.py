"""Advantage estimators: one module each, with a function `estimate`."""

from collections.abc import Sequence
from dataclasses import replace

from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.advantages import gae, grpo, reinforce, rloo
from orchestrator.algorithm.kl import token_rewards
from orchestrator.algorithm.returns import whitened
from orchestrator.config.algorithm import AlgorithmConfig

_ESTIMATORS = {"gae": gae, "grpo": grpo, "rloo": rloo, "reinforce++": reinforce}


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    """[actions] for each trajectory."""
    advantages: list[Floats] = _ESTIMATORS[config.advantage].estimate(batch, config)
    return advantages


def with_advantages(
    batch: Sequence[Trajectory], kl_coef: float, config: AlgorithmConfig
) -> list[Trajectory]:
    """Each with its token rewards, its advantages and, if it has values, its returns."""
    penalty = kl_coef if config.kl_is_reward else 0.0
    batch = [replace(each, token_rewards=token_rewards(each, penalty)) for each in batch]
    estimated = estimate(batch, config)
    advantages = whitened(estimated) if config.needs_critic and config.whiten else estimated
    return [
        replace(
            each, advantages=own, returns=each.returns if each.values is None else each.values + raw
        )
        for each, own, raw in zip(batch, advantages, estimated, strict=True)
    ]
