"""On-policy distillation: from the teachers' log-probs to each action's credit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from actors.teachers.config import TeacherConfig
from actors.types.spans import UNSEEN_LOG_RATIO
from actors.types.trajectory import ReferenceLogprobs, Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.returns import discounted, whitened

FOREIGN_DISCOUNT = 0.8
"""Chosen with `python -m benchmarks.teachers.toy`."""


def with_credit(
    batch: Sequence[Trajectory], teachers: Mapping[str, TeacherConfig]
) -> list[Trajectory]:
    """Adds to the estimator's advantages. The critic and the groups' baselines never see it."""
    totals: dict[Trajectory, Floats] = {}
    for name, config in teachers.items():
        if taught := [each for each in batch if name in each.teachers]:
            found = [each.teachers[name] for each in taught]
            own = credit(found, [each.current_logprobs for each in taught], config.discount)
            for each, part in zip(taught, own, strict=True):
                totals[each] = totals.get(each, 0) + np.float32(config.weight) * part
    return [
        replace(each, credit=totals[each], advantages=each.advantages + totals[each])
        if each in totals
        else each
        for each in batch
    ]


def credit(
    teacher: Sequence[ReferenceLogprobs], logprobs: Sequence[Floats], discount: float | None
) -> list[Floats]:
    """[actions] for each sample: minus the log-ratio of its span and, discounted, of later spans.

    With one vocabulary, a span is a token, and by default nothing else counts. With two, the
    teacher's tokens depend on the text that follows them. So part of what an action costs shows
    only in later spans, and a span's first action has a hand in the span before it.
    """
    shared = teacher[0].spans.shared
    if discount is None:
        discount = 0.0 if shared else FOREIGN_DISCOUNT
    costs, places = zip(*map(_by_span, teacher, logprobs), strict=True)
    if shared and not discount:
        return [-own for own in costs]
    to_come = discounted(costs, discount)
    spans = np.concatenate(to_come)
    # After the last span, actions that spell nothing are their nat worse than the average.
    trailing = np.float32(spans.sum() / max(len(spans), 1) + UNSEEN_LOG_RATIO)
    owed = []
    for own, later, place in zip(costs, to_come, places, strict=True):
        # Had this action extended the span before it, it would pay for all of that span.
        closed = np.append(np.float32(0), own)[place] * (np.diff(place, prepend=0) > 0)
        owed.append(np.append(later, trailing)[place] + (0 if shared else closed))
    # A sum over several spans is far from zero, which is only noise in the gradient.
    return whitened([-each for each in owed], scale=False)


def _by_span(teacher: ReferenceLogprobs, logprobs: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """[spans] Their log-ratios. [actions] The span of each, or one past the last.

    An action that spells nothing joins the next span. Alone it would cost one nat, and so pay
    wherever the policy is further than that from the teacher.
    """
    closers = np.unique(teacher.spans.reads)
    places = np.searchsorted(closers, np.arange(len(logprobs)))
    ratios = teacher.spans.log_ratios(logprobs, teacher.logprobs)
    return np.bincount(places, ratios, len(closers) + 1)[:-1].astype(np.float32), places


def distances(
    batch: Sequence[Trajectory], teachers: Mapping[str, TeacherConfig], ratio: str = "kl"
) -> dict[str, float]:
    """For each teacher, the log-ratio for each action and its own log-prob for each byte.

    Then their means over all teachers, by weight. `ratio` names the first.
    """
    metrics, totals = dict[str, float](), np.zeros(4)
    for name, config in teachers.items():
        if taught := [each for each in batch if name in each.teachers]:
            sums = np.sum([_sums(each, each.teachers[name]) for each in taught], axis=0)
            metrics |= _means(f"teacher/{name}/", sums, ratio)
            metrics[f"teacher/{name}/samples"] = len(taught)
            totals += config.weight * sums
    return metrics | _means("teacher_", totals, ratio) if metrics else {}


def _sums(sample: Trajectory, found: ReferenceLogprobs) -> tuple[float, float, float, float]:
    """(log-ratio, actions, the teacher's log-prob, bytes). An end of text counts as a byte."""
    ratios = found.spans.log_ratios(sample.current_logprobs, found.logprobs)
    size = sum(len(turn.sampled) + (turn.finish == "eos") for turn in sample.transcript.turns)
    return float(ratios.sum()), len(ratios), float(found.logprobs.sum()), max(size, 1)


def _means(prefix: str, sums: NDArray[np.float64], ratio: str) -> dict[str, float]:
    log_ratio, actions, logprob, size = map(float, sums)
    return {prefix + ratio: log_ratio / actions, f"{prefix}logprob": logprob / size}
