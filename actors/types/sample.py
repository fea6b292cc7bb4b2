"""The driver's record of a trajectory: keys, lengths and scalars, and references to the rest."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from actors.types.held import Held
from actors.types.score import Score
from actors.types.trajectory import (
    Counts,
    Dropped,
    Key,
    ReferenceLogprobs,
    Trajectory,
    Unanswered,
    Values,
)
from actors.types.transcript import Finish, Floats, Row, Transcript

F = TypeVar("F", ReferenceLogprobs, Values)


class Reading(NamedTuple, Generic[F]):
    """What a model found for one sample."""

    found: Held[F]
    counts: Counts


def readings(answers: Iterable[F | Dropped]) -> list[Reading[F] | Dropped]:
    return [x if isinstance(x, Dropped) else Reading(Held.of(x), x.counts) for x in answers]


class Sample(NamedTuple):
    """A tuple, because a step copies and pickles thousands of them, several times."""

    key: Key
    row: Row
    finish: Finish
    turn_lengths: tuple[int, ...]
    """[turns] In actions."""
    tokens: int
    """All that the policy was shown or sampled."""
    version: int
    """That of its oldest action."""
    interrupted: bool
    """Newer weights sampled some of its actions."""
    sampled: Held[Trajectory]
    """As the engine made it."""
    trajectory: Held[Trajectory]
    """With all the arrays that have joined it since."""
    counts: Mapping[str, Counts]
    """By role."""
    scores: Mapping[str, Score]
    """By rewarder."""
    dropped: tuple[Dropped, ...]
    teachers: tuple[str, ...] = ()
    """Those that have read it."""
    reward: float = 0.0
    """The scores, mixed."""
    penalty: float = 0.0
    """For being overlong."""
    tied: bool = False
    """Its group's rewards are all equal, so dynamic sampling has replaced the group."""
    old_logprobs: Held[Floats] | None = None
    credit: float = 0.0
    """The mean of the teachers' part of its advantages."""

    @classmethod
    def of(cls, sampled: Trajectory) -> "Sample":
        transcript, held = sampled.transcript, Held.of(sampled)
        versions = sampled.versions if len(sampled.versions) else np.zeros(1, np.int32)
        return cls(
            sampled.key,
            transcript.row,
            transcript.finish,
            tuple(sampled.turn_lengths),
            sampled.tokens,
            version=int(versions.min()),
            interrupted=bool(np.ptp(versions)),
            sampled=held,
            trajectory=held,
            counts=sampled.counts,
            scores=sampled.scores,
            dropped=sampled.dropped,
        )

    @property
    def actions(self) -> int:
        return sum(self.turn_lengths)

    def rewarded(self, with_scores: bool = True) -> Held[Trajectory]:
        """The trajectory, with what the driver has found out."""
        scores = self.scores if with_scores else None
        return self.trajectory.then(_rewarded, self.reward, self.penalty, self.dropped, scores)

    def with_reference(self, answer: Reading[ReferenceLogprobs] | Dropped) -> "Sample":
        if isinstance(answer, Dropped):
            return self._overflowed(answer)
        return self._replace(
            trajectory=self.trajectory.then(Trajectory.with_reference, answer.found),
            counts={**self.counts, "reference": answer.counts},
        )

    def with_teacher(self, name: str, answer: Reading[ReferenceLogprobs] | Dropped) -> "Sample":
        if isinstance(answer, Unanswered):
            return self._replace(dropped=(*self.dropped, answer))
        if isinstance(answer, Dropped):
            return self._overflowed(answer)
        return self._replace(
            trajectory=self.trajectory.then(Trajectory.with_teacher, name, answer.found),
            counts={**self.counts, f"teachers.{name}": answer.counts},
            teachers=(*self.teachers, name),
        )

    def with_values(self, answer: Reading[Values] | Dropped) -> "Sample":
        if isinstance(answer, Dropped):
            return self._overflowed(answer)
        return self._replace(
            trajectory=self.trajectory.then(Trajectory.with_values, answer.found),
            counts={**self.counts, "critic": answer.counts},
        )

    def with_old_logprobs(self, logprobs: Held[Floats]) -> "Sample":
        trajectory = self.trajectory.then(Trajectory.with_old_logprobs, logprobs)
        return self._replace(trajectory=trajectory, old_logprobs=logprobs)

    def _overflowed(self, dropped: Dropped) -> "Sample":
        counts = {**self.counts, dropped.by: {"overflows": 1}}
        return self._replace(dropped=(*self.dropped, dropped), counts=counts)


def transcripts(batch: Iterable[Sample]) -> Held[list[Transcript]]:
    return Held.all(each.sampled for each in batch).then(_transcripts)


def _transcripts(batch: Iterable[Trajectory]) -> list[Transcript]:
    return [each.transcript for each in batch]


def _rewarded(
    trajectory: Trajectory,
    reward: float,
    penalty: float,
    dropped: tuple[Dropped, ...],
    scores: Mapping[str, Score] | None,
) -> Trajectory:
    return replace(trajectory, reward=reward, penalty=penalty, dropped=dropped, scores=scores or {})
