"""One sample, from the request for it to the update that trains on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from actors.types.context import Context
from actors.types.score import Score
from actors.types.spans import Spans
from actors.types.transcript import Floats, Ints, Row, Transcript

Counts = Mapping[str, float]
"""What crossing the bridge to one role cost, for the metrics."""


class Key(NamedTuple):
    """A sample's place in the run. It fixes its seed and its order."""

    step: int
    """The step that it was admitted for; `drop_ties` may move it up. 0: none trains on it."""
    group: int
    """Its prompt's place among those of that step. A group is one prompt's samples."""
    sample: int
    serial: int = 0
    """Tells apart the requests for an episode's turns."""


class Sampling(NamedTuple):
    """How actions are drawn."""

    temperature: float
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)  # Slots would make it slow to pickle.
class Request:
    """What an engine needs to sample one response."""

    key: Key
    row: Row
    seed: int
    limit: int | None = None
    """Ends the response before `rollout.max_new_tokens`."""
    sampling: Sampling | None = None
    """In place of the `rollout` section's. Log-probs stay at `rollout.temperature`."""
    context: Context | None = None
    """For a turn of an episode: what it answers, in place of the row's prompt."""
    room: int | None = None
    """The tokens that the episode has left, for what the turn observes and what it samples."""


class Dropped(NamedTuple):
    """Why a sample is left out of training."""

    by: str
    """A role's name."""
    reason: str


class Unanswered(Dropped):
    """A teacher's server failed on it. Any other sample that a model drops is too long."""


class Values(NamedTuple):
    values: Floats
    """[actions]"""
    counts: Counts


class ReferenceLogprobs(NamedTuple):
    logprobs: Floats
    """[reference tokens]"""
    spans: Spans
    counts: Counts


def _not_yet() -> Floats:
    return np.empty(0, np.float32)


@dataclass(frozen=True, slots=True, eq=False)
class Trajectory:
    """An engine makes it, and the other fields join in this order.

    An episode is one trajectory. Its [actions] are those of all its turns, in order.
    Workers hold these. The driver has a `Sample` for each.
    """

    key: Key
    transcript: Transcript
    logprobs: Floats
    """[actions] The sampler's, at its temperature and before top-p."""
    versions: Ints
    """[actions] How many steps the weights that sampled the action had trained."""
    counts: Mapping[str, Counts] = field(default_factory=dict)
    """By role."""
    malformed: str | None = None
    """Why a tool call that a single turn began could not be parsed."""
    turn_rewards: tuple[float, ...] = ()
    """[turns] The environment's. Their sum is among the `scores`."""

    scores: Mapping[str, Score] = field(default_factory=dict)
    """By rewarder."""
    reference: ReferenceLogprobs | None = None
    teachers: Mapping[str, ReferenceLogprobs] = field(default_factory=dict)
    """By name, of those that its row is routed to."""
    values: Floats | None = None
    """[actions] The critic's estimate before each action."""
    reward: float = 0.0
    """The scores, mixed."""
    penalty: float = 0.0
    """For being overlong."""
    dropped: tuple[Dropped, ...] = ()

    old_logprobs: Floats | None = None
    """[actions] The trainer's before the step's updates, in a step that has a pass for them."""
    token_rewards: Floats = field(default_factory=_not_yet)
    """[actions] Each reward on the last action of its turn, less the penalties."""
    advantages: Floats = field(default_factory=_not_yet)
    """[actions]"""
    returns: Floats = field(default_factory=_not_yet)
    """[actions] The critic's targets."""
    credit: Floats | None = None
    """[actions] The teachers' part of the advantages."""

    @classmethod
    def empty(cls, key: Key, transcript: Transcript) -> Self:
        """Nothing could be sampled."""
        return cls(key, transcript, _not_yet(), np.empty(0, np.int32))

    @property
    def tokens(self) -> int:
        """All that the policy was shown or sampled."""
        return self.transcript.tokens

    @property
    def turn_lengths(self) -> list[int]:
        """[turns] In actions."""
        earlier = [len(turn.action_ids) for turn in self.transcript.earlier]
        return [*earlier, len(self.logprobs) - sum(earlier)]

    @property
    def current_logprobs(self) -> Floats:
        """[actions] Of the weights that train. A step in which the sampler's differ has a pass."""
        return self.logprobs if self.old_logprobs is None else self.old_logprobs

    def log_ratios(self, logprobs: Floats) -> Floats:
        """[actions] Of the policy, with these log-probs, to the reference."""
        if self.reference is None:
            return np.zeros_like(logprobs)
        return self.reference.spans.log_ratios(logprobs, self.reference.logprobs)

    def with_reference(self, found: ReferenceLogprobs) -> Self:
        return replace(self, reference=found)

    def with_teacher(self, name: str, found: ReferenceLogprobs) -> Self:
        return replace(self, teachers={**self.teachers, name: found})

    def with_values(self, found: Values) -> Self:
        return replace(self, values=found.values)

    def with_old_logprobs(self, logprobs: Floats) -> Self:
        return replace(self, old_logprobs=logprobs)
