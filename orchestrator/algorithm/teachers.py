"""On-policy distillation: from the teachers' log-probs to each action's credit."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from actors.teachers.config import TeacherConfig
from actors.types.sample import Sample
from actors.types.spans import UNSEEN_LOG_RATIO
from actors.types.trajectory import ReferenceLogprobs, Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.moments import Moments, Tally
from orchestrator.algorithm.returns import discounted

FOREIGN_DISCOUNT = 0.8
"""Chosen with `python -m benchmarks.teachers.toy`."""


def baselines(batch: Sequence[Trajectory], teachers: Mapping[str, TeacherConfig]) -> Tally:
    """These samples' part of the means over the step that `with_credit` needs."""
    tally = dict[str, Moments]()
    for name, config in teachers.items():
        taught = [each for each in batch if name in each.teachers]
        if taught and (debts := _debts(taught, name, config.discount)):
            tally |= {f"{name}/{k}": Moments.of(own) for k, own in debts._asdict().items()}
    return tally


def with_credit(
    batch: Sequence[Trajectory], teachers: Mapping[str, TeacherConfig], step: Tally
) -> list[Trajectory]:
    """Adds to the estimator's advantages. The critic and the groups' baselines never see it.

    `step` is the pooled `baselines` of all the step's samples.
    """
    totals: dict[Trajectory, Floats] = {}
    for name, config in teachers.items():
        if taught := [each for each in batch if name in each.teachers]:
            for each, part in zip(taught, _credit(taught, name, config, step), strict=True):
                totals[each] = totals.get(each, 0) + np.float32(config.weight) * part
    return [
        replace(each, credit=totals[each], advantages=each.advantages + totals[each])
        if each in totals
        else each
        for each in batch
    ]


def _credit(
    taught: Sequence[Trajectory], name: str, config: TeacherConfig, step: Tally
) -> list[Floats]:
    """[actions] for each sample: minus the log-ratio of its span and, discounted, of later spans.

    With one vocabulary, a span is a token, and by default nothing else counts.
    """
    if not (debts := _debts(taught, name, config.discount)):
        return [-_by_span(each.teachers[name], each.current_logprobs)[0] for each in taught]
    to_come, owed, trailing = (step[f"{name}/{key}"].mean for key in _Debts._fields)
    # After the last span, actions that spell nothing are their nat worse than the average.
    fine = to_come + UNSEEN_LOG_RATIO
    # A sum over several spans is far from zero, which is only noise in the gradient.
    mean = owed + fine * trailing
    return [mean - own - fine * late for own, late in zip(debts.owed, debts.trailing, strict=True)]


class _Debts(NamedTuple):
    """Each has an array for each sample."""

    to_come: list[Floats]
    """[spans] A span's log-ratio and, discounted, those of later spans."""
    owed: list[Floats]
    """[actions]"""
    trailing: list[Floats]
    """[actions] 1 after the last span."""


def _debts(taught: Sequence[Trajectory], name: str, discount: float | None) -> _Debts | None:
    """None where each action pays only for itself.

    With two vocabularies, the teacher's tokens depend on the text that follows them. So part of
    what an action costs shows only in later spans, and a span's first action has a hand in the
    span before it.
    """
    shared = taught[0].teachers[name].spans.shared
    if shared and not discount:
        return None
    spans = (_by_span(each.teachers[name], each.current_logprobs) for each in taught)
    costs, places = zip(*spans, strict=True)
    debts = _Debts(discounted(costs, FOREIGN_DISCOUNT if discount is None else discount), [], [])
    for own, later, place in zip(costs, debts.to_come, places, strict=True):
        # Had this action extended the span before it, it would pay for all of that span.
        closed = np.append(np.float32(0), own)[place] * (np.diff(place, prepend=0) > 0)
        debts.owed.append(np.append(later, np.float32(0))[place] + (0 if shared else closed))
        debts.trailing.append((place == len(own)).astype(np.float32))
    return debts


def _by_span(teacher: ReferenceLogprobs, logprobs: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """[spans] Their log-ratios. [actions] The span of each, or one past the last.

    An action that spells nothing joins the next span. Alone it would cost one nat, and so pay
    wherever the policy is further than that from the teacher.
    """
    closers = np.unique(teacher.spans.reads)
    places = np.searchsorted(closers, np.arange(len(logprobs)))
    ratios = teacher.spans.log_ratios(logprobs, teacher.logprobs)
    return np.bincount(places, ratios, len(closers) + 1)[:-1].astype(np.float32), places


class Ratio(NamedTuple):
    """One part of a mean."""

    total: float
    size: float

    @classmethod
    def pooled(cls, parts: Collection["Ratio"]) -> Self:
        return cls(sum(each.total for each in parts), sum(each.size for each in parts))

    @property
    def mean(self) -> float:
        return self.total / self.size


def distances(batch: Sequence[Trajectory], teachers: Mapping[str, TeacherConfig]) -> Tally:
    parts = by_figure(distances_of(each, teachers) for each in batch)
    ratios = {name: Ratio.pooled(own) for name, own in parts.items()}
    return {name: Moments(each.size, each.mean) for name, each in ratios.items()}


def distances_of(
    sample: Trajectory, teachers: Mapping[str, TeacherConfig], ratio: str = "kl"
) -> dict[str, Ratio]:
    """For each teacher, the log-ratio for each action and its own log-prob for each byte.

    Then those of all teachers, by weight. `ratio` names the first. An end of text counts as a byte.
    """
    figures, weighted = dict[str, Ratio](), []
    for name, found in sample.teachers.items():
        ratios = found.spans.log_ratios(sample.current_logprobs, found.logprobs)
        size = sum(len(turn.sampled) + (turn.finish == "eos") for turn in sample.transcript.turns)
        own = {
            ratio: Ratio(float(ratios.sum()), len(ratios)),
            "logprob": Ratio(float(found.logprobs.sum()), max(size, 1)),
        }
        weight = teachers[name].weight
        figures |= {f"teacher/{name}/{key}": part for key, part in own.items()}
        weighted.append({key: Ratio(weight * t, weight * n) for key, (t, n) in own.items()})
    return figures | {f"teacher_{k}": Ratio.pooled(own) for k, own in by_figure(weighted).items()}


def by_figure(samples: Iterable[Mapping[str, Ratio]]) -> dict[str, list[Ratio]]:
    parts = defaultdict(list)
    for sample in samples:
        for name, part in sample.items():
            parts[name].append(part)
    return parts


def samples_taught(batch: Sequence[Sample | Trajectory]) -> dict[str, int]:
    return dict(Counter(f"teacher/{name}/samples" for each in batch for name in each.teachers))
