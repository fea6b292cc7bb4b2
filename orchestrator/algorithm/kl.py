"""The KL penalty: its place in the reward, the control of its weight, and the budget."""

import numpy as np

from actors.bridge import Floats
from orchestrator.config.algorithm import AlgorithmConfig


def token_rewards(reward: float, log_ratios: Floats, kl_coef: float) -> Floats:
    """[actions] Each action pays for its own log-ratio, and the last one earns the reward."""
    rewards = log_ratios * np.float32(-kl_coef)
    rewards[-1] += reward
    return rewards


def adapted(kl_coef: float, kl: float, samples: int, config: AlgorithmConfig) -> float:
    """The next step's weight, by the proportional controller of Ziegler et al. (2019)."""
    if config.kl_target is None:
        return kl_coef
    error = min(max(kl / config.kl_target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * min(samples / config.kl_horizon, 1))


def overspent(kl: float, config: AlgorithmConfig) -> str | None:
    """Why a run ends at this KL, if it does."""
    budget = config.kl_budget
    if budget and kl > budget:
        return f"The KL reached {kl:.3g}. Raise algorithm.kl_budget ({budget:g}) to go on."
    return None
