"""How far samples lag the weights that train on them."""

from collections.abc import Sequence
from statistics import fmean

from actors.types.sample import Sample
from orchestrator.config.algorithm import AlgorithmConfig


def in_lockstep(config: AlgorithmConfig) -> bool:
    """Whether each step's samples come from weights that are known beforehand, so that the run is
    reproducible. Otherwise engines take new weights at once, also in the middle of a response.
    """
    return config.max_staleness <= (0 if config.drop_ties else 1)


def ages(batch: Sequence[Sample], step: int) -> list[int]:
    """In steps, of each sample's oldest action. On-policy is 0."""
    return [step - 1 - each.version for each in batch]


def spread(batch: Sequence[Sample], step: int, config: AlgorithmConfig) -> dict[str, float]:
    found = ages(batch, step)
    metrics: dict[str, float] = {"rollout/staleness": max(found)}
    if config.max_staleness:
        metrics["rollout/staleness/mean"] = fmean(found)
        metrics["rollout/interrupted"] = fmean(each.interrupted for each in batch)
        for age in range(min(config.max_staleness, step - 1) + 1):
            metrics[f"rollout/staleness/{age}"] = found.count(age) / len(found)
    return metrics


def dropped_ties(batch: Sequence[Sample], config: AlgorithmConfig) -> dict[str, float]:
    tied = {each.key[:2] for each in batch if each.tied}
    return {"rollout/dropped_ties": len(tied)} if config.drop_ties else {}
