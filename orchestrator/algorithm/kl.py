"""The KL penalty: its place in the reward, the control of its weight, and the budget."""

from collections.abc import Sequence

import numpy as np

from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.moments import Moments
from orchestrator.config.algorithm import AlgorithmConfig


def token_rewards(trajectory: Trajectory, kl_coef: float) -> Floats:
    """[actions] Each action pays for its own log-ratio, and the last of a turn earns its reward."""
    rewards = trajectory.log_ratios(trajectory.current_logprobs)
    rewards *= np.float32(-kl_coef)
    rewards[-1] += trajectory.reward - trajectory.penalty - sum(trajectory.turn_rewards)
    if trajectory.turn_rewards:
        rewards[np.cumsum(trajectory.turn_lengths) - 1] += trajectory.turn_rewards
    return rewards


def log_ratio_sums(batch: Sequence[Trajectory], logprobs: Sequence[Floats]) -> Moments:
    """One for each sample, with these log-probs as the policy's. Their mean is the KL."""
    pairs = zip(batch, logprobs, strict=True)
    return Moments.of([each.log_ratios(own).sum(keepdims=True) for each, own in pairs])


def adapted(kl_coef: float, kl: float, samples: int, config: AlgorithmConfig) -> float:
    """The next step's weight, by the proportional controller of Ziegler et al. (2019)."""
    if config.kl_target is None:
        return kl_coef
    error = min(max(kl / config.kl_target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * min(samples / config.kl_horizon, 1))


def overspent(kl: float, config: AlgorithmConfig) -> str | None:
    """Early stopping: why a run ends at this KL, if it does."""
    budget = config.kl_budget
    if budget and kl > budget:
        return f"The KL reached {kl:.3g}. Raise algorithm.kl_budget ({budget:g}) to go on."
    return None
