"""The figures of an evaluation, each a mean with its standard error."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from actors.rewards.columns import column, value_text
from actors.types.score import as_number
from actors.types.trajectory import Trajectory
from actors.types.transcript import Row
from orchestrator.algorithm.teachers import Ratio, by_figure
from orchestrator.stages.passing import pass_at, reported_ks
from orchestrator.telemetry.eval_figures import stderr_key
from orchestrator.telemetry.text import logs_of


class Outcome(NamedTuple):
    """Of one held-out response."""

    sample: Trajectory
    reward: float | None
    passed: bool | None
    distances: Mapping[str, Ratio] = {}
    """To its teachers."""


Clusters = list[list[float]]
"""[prompts][samples] A figure's numbers, where there are any."""


def estimates(groups: Sequence[Sequence[Outcome]], group_by: str | None) -> dict[str, float]:
    """Each group is one prompt's samples."""
    metrics = _summarized("eval/", _overall(groups) | _by_rewarder(groups))
    metrics |= _to_teachers("eval/", groups, "teacher")
    if group_by:
        by_value = defaultdict(list)
        for group in groups:
            by_value[value_of(group[0].sample.transcript.row, group_by)].append(group)
        for value, own in sorted(by_value.items()):
            metrics[f"eval/by/{value}/prompts"] = len(own)
            metrics |= _summarized(f"eval/by/{value}/", _overall(own))
            metrics |= _to_teachers(f"eval/by/{value}/", own, "teacher_")
    return metrics


def value_of(row: Row, key: str) -> str:
    """As text, since it names metrics."""
    return value_text(column(row, key))


def standard_error(clusters: Clusters) -> float | None:
    """Of the mean of all numbers. A prompt's samples are alike, so only prompts are independent."""
    return _error_of_pooled([Ratio(sum(cluster), len(cluster)) for cluster in clusters])


def _error_of_pooled(prompts: Sequence[Ratio]) -> float | None:
    if (count := len(prompts)) < 2:
        return None
    whole = Ratio.pooled(prompts)
    spread = math.hypot(*(total - whole.mean * size for total, size in prompts))
    return spread * math.sqrt(count / (count - 1)) / whole.size


def _to_teachers(prefix: str, groups: Sequence[Sequence[Outcome]], start: str) -> dict[str, float]:
    """The figures whose names begin with `start`. They are means over actions or bytes."""
    by_prompt = (by_figure(each.distances for each in group) for group in groups)
    pooled = ({name: Ratio.pooled(own) for name, own in prompt.items()} for prompt in by_prompt)
    metrics = {}
    for name, prompts in by_figure(pooled).items():
        if name.startswith(start):
            metrics[prefix + name] = Ratio.pooled(prompts).mean
            if (error := _error_of_pooled(prompts)) is not None:
                metrics[stderr_key(prefix + name)] = error
    return metrics


def _overall(groups: Sequence[Sequence[Outcome]]) -> dict[str, Clusters]:
    judged = [group for group in groups if any(each.passed is not None for each in group)]
    counts = [(len(group), sum(bool(each.passed) for each in group)) for group in judged]
    ks = reported_ks(min((samples for samples, _ in counts), default=1))
    return {
        "reward": _clusters(groups, lambda each: each.reward),
        **{f"pass@{k}": [[pass_at(k, *count)] for count in counts] for k in ks},
        "length": _clusters(groups, lambda each: len(each.sample.logprobs)),
    }


def _by_rewarder(groups: Sequence[Sequence[Outcome]]) -> dict[str, Clusters]:
    """A score, and each key that a rule logs, counts where a sample has it."""
    figures: defaultdict[str, defaultdict[int, list[float]]]
    figures = defaultdict(lambda: defaultdict(list))
    for prompt, group in enumerate(groups):
        for name, score in (item for each in group for item in each.sample.scores.items()):
            if (value := as_number(score.value)) is not None:
                figures[f"reward/{name}"][prompt].append(value)
            for key, number in logs_of(score).items():
                figures[f"reward/{name}/logs/{key}"][prompt].append(number)
    return {name: list(by_prompt.values()) for name, by_prompt in figures.items()}


def _clusters(
    groups: Iterable[Sequence[Outcome]], figure: Callable[[Outcome], float | None]
) -> Clusters:
    found = ([number for number in map(figure, group) if number is not None] for group in groups)
    return list(filter(None, found))


def _summarized(prefix: str, figures: Mapping[str, Clusters]) -> dict[str, float]:
    """A mean of nothing is left out."""
    metrics = {}
    for name, clusters in figures.items():
        if clusters:
            metrics[prefix + name] = fmean(number for cluster in clusters for number in cluster)
        if (error := standard_error(clusters)) is not None:
            metrics[stderr_key(prefix + name)] = error
    return metrics
