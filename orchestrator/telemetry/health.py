"""Notice the ways in which PPO goes wrong without an error, and say which setting to try.

Each check looks at several steps, because one step of a small batch is mostly noise.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

_KEPT_STEPS = 30
_QUIET_STEPS = 20
"""Steps for which a fault must be gone before it is worth a second warning."""


@dataclass(frozen=True, slots=True)
class HealthWarning:
    kind: str
    message: str
    step: int


class _History:
    """The first and the latest values of each metric, and the run's settings."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._first: defaultdict[str, list[float]] = defaultdict(list)
        self._latest: defaultdict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=_KEPT_STEPS)
        )

    def add(self, metrics: Mapping[str, Any]) -> None:
        for key, value in metrics.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._latest[key].append(value)
                if len(self._first[key]) < _KEPT_STEPS:
                    self._first[key].append(value)

    def first(self, key: str, steps: int) -> list[float]:
        return self._first[key][:steps]

    def latest(self, key: str, steps: int) -> list[float]:
        """Empty until there are that many."""
        values = self._latest[key]
        return list(values)[-steps:] if len(values) >= steps else []

    def setting(self, section: str, key: str) -> Any:
        return (self._config.get(section) or {}).get(key)

    @property
    def rewarders(self) -> list[str]:
        return list(self._config.get("rewards") or ())

    @property
    def has_teachers(self) -> bool:
        return bool(self._config.get("teachers"))

    @property
    def has_other_reference(self) -> bool:
        return self.setting("reference", "model") not in (None, self.setting("policy", "model"))

    @property
    def has_foreign_reference(self) -> bool:
        """One that takes the sampled ids has a token for each action, unless a sample overflows."""
        inflation = self._latest["bridge/reference/inflation"]
        overflowed = self._latest["bridge/reference/overflows"]
        return any(each > 1 or (each < 1 and not overflowed) for each in inflation)


def _runaway_kl(history: _History) -> str | None:
    if not (kl := history.latest("kl", 3)):
        return None
    # Another model is some way from the policy before any training.
    start = median(history.first("kl", 3)) if history.has_other_reference else 0.0
    length = median(history.latest("response/length", 3) or [0.0])
    if median(kl) - start <= max(25.0, 0.25 * length):
        return None
    return (
        f"KL has run away to {median(kl):.1f} nats a response, so the policy may be exploiting "
        "the reward. Read the samples, and raise algorithm.kl_coef or lower policy.lr."
    )


def _negative_kl(history: _History) -> str | None:
    kl = history.latest("kl", 10)
    if sum(value < 0 for value in kl) < 9 or median(kl) > -0.1:
        return None
    fixes = {
        "rollout.top_p=1": history.setting("rollout", "top_p") not in (None, 1),
        "algorithm.max_staleness=0": history.setting("algorithm", "max_staleness"),
        "a reference.model with the policy's tokenizer": history.has_foreign_reference,
    }
    fix = ", or ".join(fix for fix, applies in fixes.items() if applies)
    return (
        f"KL stays negative, near {median(kl):.2f}, so its penalty has become a bonus. "
        f"Try {fix or 'the same policy.dtype and reference.dtype, without reference.quantize'}."
    )


def _entropy_collapse(history: _History) -> str | None:
    if not (entropy := history.latest("policy/entropy", 5)):
        return None
    start = median(history.first("policy/entropy", 5))
    if median(entropy) >= 0.2 * start:
        return None
    return (
        f"Entropy has collapsed from {start:.2f} to {median(entropy):.2f} nats a token, so the "
        "policy hardly explores. Raise algorithm.kl_coef or lower policy.lr."
    )


def _constant_reward(history: _History) -> str | None:
    if history.has_teachers:  # Then there is something to learn, whatever the rewards.
        return None
    check = "Try `parley score` on a good and a bad response"
    if (reward := _only_reward(history, steps=3)) is not None:
        first = history.first("reward/mean", 3)
        if reward >= max(first) and not _is_flat([*first, reward]):
            return _solved_task(history, start=fmean(first))
        return (
            f"Every sample gets the reward {reward:.3g}, so there is nothing to learn. {check}, "
            "then fix the rewards section, or raise rollout.temperature or rollout.max_new_tokens."
        )
    if (tied := history.latest("response/tied", 5)) and min(tied) == 1:
        return (
            "All samples of a prompt get the same reward, so none is preferred to another. "
            f"{check}, then raise rollout.temperature or data.samples_per_prompt."
        )
    for name in history.rewarders:
        key = f"reward/{name}"
        if (scores := history.latest(key, 10)) and _is_flat(scores + history.first(key, 10)):
            return (
                f"The score of rewards.{name} stays at {scores[0]:.3g}, so it teaches nothing. "
                f"{check}, then fix or remove rewards.{name}."
            )
    return None


def _solved_task(history: _History, start: float) -> str | None:
    """A reward that was learned to the full is no fault, until the run spends long on it."""
    if (reward := _only_reward(history, steps=10)) is None:
        return None
    return (
        f"The reward has risen from {start:.3g} to {reward:.3g} for every sample, so further steps "
        "teach nothing. Read the samples, and lower run.steps or give data.train harder prompts."
    )


def _only_reward(history: _History, steps: int) -> float | None:
    """The reward that every sample of the latest steps got, if there is one."""
    means, spreads = history.latest("reward/mean", steps), history.latest("reward/std", steps)
    return means[0] if spreads and _is_flat([0.0, *spreads]) and _is_flat(means) else None


def _is_flat(values: list[float]) -> bool:
    return bool(values) and max(values) - min(values) < 1e-7


def _cut_responses(history: _History) -> str | None:
    shares = history.latest("response/truncated", 5)
    if not shares or fmean(shares) <= 0.5 or history.setting("rollout", "ignore_eos"):
        return None
    if history.has_teachers and not history.rewarders:  # A teacher scores any part of a text.
        return None
    return (
        f"{fmean(shares):.0%} of responses are cut at the length limit, so rewarders judge "
        "unfinished text. Raise rollout.max_new_tokens, or set rollout.stop."
    )


def _useless_critic(history: _History) -> str | None:
    explained = history.latest("critic/explained_variance", 30)
    if not explained or sum(value > 0.05 for value in explained) > 3:
        return None
    # A new head starts far below zero, and is not useless while it climbs.
    if median(explained[15:]) > median(explained[:15]) + 0.1:
        return None
    return (
        f"The critic explains nothing: explained variance is near {median(explained):.2f} over "
        "30 steps. Try another critic.lr or critic.head_lr, or algorithm.advantage=grpo."
    )


def _odd_splits(history: _History) -> str | None:
    if not history.has_foreign_reference or not (now := history.latest("bridge/noncanonical", 10)):
        return None
    start = fmean(history.first("bridge/noncanonical", 10))
    if fmean(now) - start <= 0.25:
        return None
    return (
        f"Samples that are split into unusual tokens rose from {start:.0%} to {fmean(now):.0%}. "
        "That lowers the KL to a foreign reference without bringing the text any closer. "
        "Set reference.charge_odd_splits, or use a reference.model with the policy's tokenizer."
    )


_CHECKS: dict[str, Callable[[_History], str | None]] = {
    "runaway_kl": _runaway_kl,
    "negative_kl": _negative_kl,
    "entropy_collapse": _entropy_collapse,
    "constant_reward": _constant_reward,
    "cut_responses": _cut_responses,
    "useless_critic": _useless_critic,
    "odd_splits": _odd_splits,
}


class Health:
    """Watches a run's metrics. To resume, show it the earlier steps again."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._history = _History(config or {})
        self._steps = 0
        self._last_seen: dict[str, int] = {}

    def observe(self, metrics: Mapping[str, Any]) -> list[HealthWarning]:
        """The warnings that begin at this step."""
        self._steps += 1
        self._history.add(metrics)
        begun = []
        for kind, check in _CHECKS.items():
            if message := check(self._history):
                if self._steps - self._last_seen.get(kind, -math.inf) > _QUIET_STEPS:
                    begun.append(HealthWarning(kind, message, metrics.get("step", self._steps)))
                self._last_seen[kind] = self._steps
        return begun
