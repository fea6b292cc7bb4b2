"""Which responses pass, and pass@k."""

import math
from collections.abc import Mapping

from actors.rewards.kinds.model import ModelRewarderConfig
from actors.types.score import Score, as_number
from orchestrator.config.schema import TrainConfig


def pass_scores(config: TrainConfig) -> dict[str, float]:
    """The least score that passes, by rewarder. A reward model's scale or a length has no mark."""
    return config.eval.pass_scores or {
        name: 1.0
        for name, rewarder in (
            config.reward_terms if config.environment_rewards else config.rewards
        ).items()
        if rewarder.weight > 0
        and not isinstance(rewarder, ModelRewarderConfig)
        and getattr(rewarder, "function", None) != "length"
    }


def what_passes(config: TrainConfig) -> str | None:
    marks = " and ".join(f"{name} >= {least:g}" for name, least in pass_scores(config).items())
    return f"A response passes if {marks}." if marks else None


def passed(scores: Mapping[str, Score], least: Mapping[str, float]) -> bool | None:
    """None if none of those rewarders applies. One that fails to score gives no pass."""
    verdicts = [
        (value := as_number(score.value)) is not None and value >= least[name]
        for name, score in scores.items()
        if name in least and (score.value is not None or score.error is not None)
    ]
    return all(verdicts) if verdicts else None


def reported_ks(samples: int) -> list[int]:
    """The powers of two, and the number of samples itself."""
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def pass_at(k: int, samples: int, passes: int) -> float:
    """The chance that k of these samples hold a pass, which is unbiased (Chen et al., 2021)."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)
