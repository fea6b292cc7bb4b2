"""Advantage estimators: one module each, with a function `estimate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from actors.types.sample import Sample
from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.advantages import gae, grpo, own, reinforce, rloo
from orchestrator.algorithm.kl import token_rewards
from orchestrator.algorithm.moments import Moments
from orchestrator.algorithm.returns import floored
from orchestrator.config.algorithm import AlgorithmConfig

_ESTIMATORS = {"gae": gae, "grpo": grpo, "rloo": rloo, "reinforce++": reinforce}


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    """[actions] for each trajectory, before whitening."""
    estimator = own if config.has_own_advantage else _ESTIMATORS[config.advantage]
    advantages: list[Floats] = estimator.estimate(batch, config)
    return advantages


class Whitening(NamedTuple):
    """Advantage normalization, to mean 0 and deviation 1 over all the actions of a step."""

    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(
        cls, estimates: Moments, step: Sequence[Sample | Trajectory], config: AlgorithmConfig
    ) -> Self:
        flat = config.advantage == "reinforce++" and reinforce.is_flat(step, config)
        return cls(estimates.mean, 1.0 if flat else floored(estimates.deviation))


def whitens(config: AlgorithmConfig) -> bool:
    return config.advantage == "reinforce++" or (config.advantage == "gae" and config.whiten)


def moments(batch: Sequence[Trajectory], kl_coef: float, config: AlgorithmConfig) -> Moments:
    """Of the estimates, before whitening."""
    return Moments.of(estimate(_with_token_rewards(batch, kl_coef, config), config))


def with_advantages(
    batch: Sequence[Trajectory], kl_coef: float, config: AlgorithmConfig, whitening: Whitening
) -> list[Trajectory]:
    """Each with its token rewards, its advantages and, if it has values, its returns.

    The batch may be any whole groups of the step that `whitening` is of.
    """
    batch = _with_token_rewards(batch, kl_coef, config)
    advantages = estimate(batch, config)
    if config.needs_critic:
        batch = _with_returns(batch, advantages, config)
    whitened = ((each - whitening.mean) / whitening.scale for each in advantages)
    return [replace(t, advantages=a) for t, a in zip(batch, whitened, strict=True)]


def _with_token_rewards(
    batch: Sequence[Trajectory], kl_coef: float, config: AlgorithmConfig
) -> list[Trajectory]:
    penalty = kl_coef if config.kl_is_reward else 0.0
    return [replace(each, token_rewards=token_rewards(each, penalty)) for each in batch]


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
