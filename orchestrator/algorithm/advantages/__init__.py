"""Advantage estimators: one module each, with a function `estimate`."""

from collections.abc import Sequence
from dataclasses import replace

from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.advantages import gae, grpo, own, reinforce, rloo
from orchestrator.algorithm.kl import token_rewards
from orchestrator.algorithm.returns import whitened
from orchestrator.config.algorithm import AlgorithmConfig

_ESTIMATORS = {"gae": gae, "grpo": grpo, "rloo": rloo, "reinforce++": reinforce}


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    """[actions] for each trajectory."""
    estimator = own if config.has_own_advantage else _ESTIMATORS[config.advantage]
    advantages: list[Floats] = estimator.estimate(batch, config)
    return advantages


def with_advantages(
    batch: Sequence[Trajectory], kl_coef: float, config: AlgorithmConfig
) -> list[Trajectory]:
    """Each with its token rewards, its advantages and, if it has values, its returns."""
    penalty = kl_coef if config.kl_is_reward else 0.0
    batch = [replace(each, token_rewards=token_rewards(each, penalty)) for each in batch]
    advantages = estimate(batch, config)
    if config.needs_critic:
        batch = _with_returns(batch, advantages, config)
    if config.advantage == "gae" and config.whiten:
        advantages = whitened(advantages)
    return [replace(t, advantages=a) for t, a in zip(batch, advantages, strict=True)]


def _with_returns(
    batch: Sequence[Trajectory], estimated: list[Floats], config: AlgorithmConfig
) -> list[Trajectory]:
    """The critic's targets are its values plus GAE's advantages, at the critic's own lambda."""
    if config.critic_lam is not None:
        estimated = gae.estimate(batch, replace(config, lam=config.critic_lam))
    elif config.has_own_advantage:
        estimated = gae.estimate(batch, config)
    return [
        each if each.values is None else replace(each, returns=each.values + advantages)
        for each, advantages in zip(batch, estimated, strict=True)
    ]
