"""Turns every rewarder's scores into one reward for each sample."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Self

import numpy as np

from actors.errors import RunError
from actors.rewards import Fallback, RewarderConfig, Score
from actors.rewards.columns import column, value_text
from actors.rewards.rewarder import scoring_error
from actors.types.sample import Sample
from actors.types.trajectory import Dropped
from actors.types.transcript import Row, Transcript
from orchestrator.algorithm.lengths import overlong_penalties
from orchestrator.algorithm.moments import Moments
from orchestrator.config.schema import TrainConfig


@dataclass(frozen=True)
class Rewards:
    total: list[float | None]
    """[samples] The weighted sum of the parts, less any penalty. None: the sample is dropped."""
    parts: list[dict[str, float | None]]
    """[samples] Each score, normalised and clipped but not weighted. None: there is none."""
    dropped: list[tuple[Dropped, ...]]
    """[samples] By whom, and why."""
    metrics: dict[str, float]


class RewardMix:
    def __init__(
        self,
        configs: Mapping[str, RewarderConfig],
        unfinished_penalty: float = 0.0,
        overlong_penalties: Callable[[Sequence[Sample]], list[float]] | None = None,
    ) -> None:
        """`unfinished_penalty` is subtracted from the reward of a response that hit the cap."""
        self.configs = dict(configs)
        self.unfinished_penalty = unfinished_penalty
        self.overlong_penalties = overlong_penalties
        self.moments = {name: Moments() for name, config in configs.items() if config.normalize}

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        algorithm = config.algorithm
        overlong = (
            partial(overlong_penalties, config=config) if algorithm.overlong_penalty else None
        )
        return cls(config.reward_terms, algorithm.unfinished_penalty, overlong)

    def applies(self, name: str, row: Row) -> bool:
        """Whether the row passes this rewarder's `where`."""
        return matches(self.configs[name].where, row)

    def combine(
        self,
        transcripts: Sequence[Transcript | Sample],
        scores: Mapping[str, Sequence[Score]],
    ) -> Rewards:
        """Mix one batch. The running statistics first take in all its scores."""
        checked = {name: _checked(name, scores[name], len(transcripts)) for name in self.configs}
        # Any failure raises here, before the statistics change.
        fallbacks = [
            {
                name: self._fallback(name, each[i], transcript.row)
                for name, each in checked.items()
                if each[i].error is not None
            }
            for i, transcript in enumerate(transcripts)
        ]
        for name in self.moments:
            for value in _values(checked[name]):
                self.moments[name] += Moments(1, value)

        parts = [
            {name: self._shaped(name, each[i].value) for name, each in checked.items()} | stated
            for i, stated in enumerate(fallbacks)
        ]
        total = [
            None if None in stated.values() else self._total(transcript, part)
            for transcript, part, stated in zip(transcripts, parts, fallbacks, strict=True)
        ]
        dropped = [
            tuple(
                Dropped(f"rewards.{name}", str(checked[name][i].error))
                for name, number in stated.items()
                if number is None
            )
            for i, stated in enumerate(fallbacks)
        ]
        return Rewards(total, parts, dropped, _metrics(total, checked))

    def reward(self, batch: Sequence[Sample]) -> tuple[list[Sample], Rewards]:
        """`combine`, with each sample given its reward or its drops."""
        scores = {name: [each.scores[name] for each in batch] for name in self.configs}
        rewards = self.combine(batch, scores)
        batch = [
            each._replace(reward=total or 0.0, dropped=each.dropped + dropped)
            for each, total, dropped in zip(batch, rewards.total, rewards.dropped, strict=True)
        ]
        if self.overlong_penalties:
            return _penalized(batch, rewards, self.overlong_penalties(batch))
        return batch, rewards

    def without_statistics(self) -> "RewardMix":
        """For evaluations: on one scale for the whole run, and without the overlong penalty."""
        raw = {
            name: replace(config, normalize=False, clip=None) if config.normalize else config
            for name, config in self.configs.items()
        }
        return RewardMix(raw, self.unfinished_penalty)

    def state(self) -> dict[str, Any]:
        return {self._stored_as(name): asdict(moments) for name, moments in self.moments.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """A rewarder that the state does not know starts afresh."""
        self.moments = {n: Moments(**state.get(self._stored_as(n), {})) for n in self.moments}

    def _stored_as(self, name: str) -> str:
        return f"{name} version {version}" if (version := self.configs[name].version) else name

    def _fallback(self, name: str, score: Score, row: Row) -> float | None:
        """The number that stands in for a failed score, or None to drop the sample."""
        config = self.configs[name]
        setting = "on_overflow" if score.overflow and hasattr(config, "on_overflow") else "on_error"
        choice: Fallback = getattr(config, setting)
        if choice == "fail":
            raise scoring_error(f"rewards.{name}", row, str(score.error), setting)
        return None if choice == "drop" else float(choice)

    def _shaped(self, name: str, value: float | None) -> float | None:
        if value is None:
            return None
        if name in self.moments:
            mean, deviation = self.moments[name].mean, self.moments[name].deviation
            # Scores that have not varied give no scale, and rounding noise must not become one.
            value = (value - mean) / (deviation if deviation > 1e-6 else 1.0)
        low, high = self.configs[name].clip or (-math.inf, math.inf)
        return float(min(max(value, low), high))

    def _total(self, transcript: Transcript | Sample, part: Mapping[str, float | None]) -> float:
        total = sum(self.configs[name].weight * (value or 0.0) for name, value in part.items())
        if not math.isfinite(total):
            raise RunError(f"the scores of {transcript.row.name} add up to {total}: {part}")
        return total - (self.unfinished_penalty if transcript.finish == "length" else 0.0)


def _penalized(
    batch: Sequence[Sample], rewards: Rewards, penalties: Sequence[float]
) -> tuple[list[Sample], Rewards]:
    """Like the KL penalty, these join the token rewards and not `reward`, so that a group whose
    answers are all wrong still ties. The totals and the metrics include them.
    """
    shaped, total = [], []
    for each, reward, penalty in zip(batch, rewards.total, penalties, strict=True):
        shaped.append(each._replace(penalty=penalty))
        total.append(None if reward is None else reward - penalty)
    metrics = rewards.metrics | _summary(total) | {"response/overlong_penalty": fmean(penalties)}
    return shaped, replace(rewards, total=total, metrics=metrics)


def matches(where: Mapping[str, Any], row: Row) -> bool:
    return all(
        value_text(column(row, key))
        in map(value_text, wanted if isinstance(wanted, list) else [wanted])
        for key, wanted in where.items()
    )


def _checked(name: str, scores: Sequence[Score], count: int) -> list[Score]:
    """The scores, each with a finite value, or an error, or neither."""
    if len(scores) != count:
        raise RunError(f"rewards.{name} gave {len(scores)} scores for {count} samples")
    return [
        Score.of(score.value, score.counts)
        if score.error is None and score.value is not None
        else Score(None, score.error, score.overflow, score.counts)
        for score in scores
    ]


def _values(scores: Sequence[Score]) -> list[float]:
    return [score.value for score in scores if score.value is not None]


def _summary(total: Sequence[float | None]) -> dict[str, float]:
    """A mean of nothing is left out, never reported as zero."""
    kept = [reward for reward in total if reward is not None]
    metrics = {"reward/mean": fmean(kept), "reward/std": float(np.std(kept))} if kept else {}
    return metrics | {"reward/dropped": len(total) - len(kept)}


def _metrics(total: list[float | None], scores: Mapping[str, list[Score]]) -> dict[str, float]:
    metrics = _summary(total)
    metrics["reward/unscored"] = sum(
        all(score.value is None and score.error is None for score in sample)
        for sample in zip(*scores.values(), strict=True)
    )
    for name, each in scores.items():
        prefix = f"reward/{name}"
        if values := _values(each):
            metrics |= {prefix: fmean(values), f"{prefix}/std": float(np.std(values))}
        metrics[f"{prefix}/failures"] = sum(score.error is not None for score in each)
        counts = defaultdict(list)
        for score in each:
            for key, count in score.counts.items():
                counts[key].append(count)
            if score.overflow:
                counts["bridge/overflows"].append(1)
        for key, numbers in counts.items():
            if key.startswith("bridge/"):
                metrics[f"bridge/rewards.{name}/{key.removeprefix('bridge/')}"] = sum(numbers)
            else:
                metrics[f"{prefix}/{key}"] = (fmean if key.startswith("logs/") else sum)(numbers)
    return metrics
