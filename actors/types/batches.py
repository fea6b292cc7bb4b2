"""What the driver and the roles hand each other: ragged, with one record for each sample."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from actors.types.spans import Spans
from actors.types.transcript import Floats, Reply, Row, Transcript

T = TypeVar("T")
Counts = Mapping[str, float]


@dataclass(frozen=True, slots=True)
class Request:
    """A prompt, and one seed for each response wanted."""

    row: Row
    seeds: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    transcript: Transcript
    logprobs: Floats
    """[actions] The sampler's, at its temperature and before top-p."""
    version: int
    """How many steps the weights that sampled it had trained."""
    counts: Counts = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class Values:
    values: Floats | None
    """[actions] None: the response does not fit the critic, and the sample is dropped."""
    counts: Counts


@dataclass(frozen=True, slots=True, eq=False)
class ReferenceLogprobs:
    logprobs: Floats | None
    """[reference tokens] None: the response does not fit, and the sample is dropped."""
    spans: Spans | None
    counts: Counts


@dataclass(frozen=True, slots=True, eq=False)
class PolicyExample:
    transcript: Transcript
    advantages: Floats
    """[actions]"""
    old_logprobs: Floats | None = None
    """[actions] None in a step of one update, whose own forward pass gives them."""
    sampler_logprobs: Floats | None = None
    """[actions] Given where sampler and trainer may differ, for importance weights."""
    reference_logprobs: Floats | None = None
    """[actions] Given when the KL penalty is a loss."""


@dataclass(frozen=True, slots=True, eq=False)
class CriticExample:
    transcript: Transcript
    old_values: Floats
    returns: Floats


@dataclass(frozen=True, slots=True)
class Demonstration:
    """A response to imitate."""

    row: Row
    response: Reply


@dataclass(frozen=True, slots=True)
class Pair:
    """The chosen response should outscore the rejected one by the margin."""

    row: Row
    chosen: Reply
    rejected: Reply
    margin: float | None = None

    @property
    def transcripts(self) -> tuple[Transcript, Transcript]:
        """The two sides as a reward model meets them in PPO."""
        return Transcript.of(self.row, self.chosen), Transcript.of(self.row, self.rejected)


@dataclass(frozen=True, slots=True)
class Weighted(Generic[T]):
    """An example, and the weight of each of its loss terms in the whole minibatch's loss.

    The driver sets the weights, so the loss does not depend on how ranks and micro-batches
    divide the examples.
    """

    example: T
    weight: float


@dataclass(frozen=True, slots=True, eq=False)
class Update:
    """One rank's account of one optimizer step."""

    sums: Mapping[str, float]
    """This rank's part of each weighted mean, such as the loss. Ranks add up."""
    grad_norm: float
    """Of the whole gradient, before clipping. NaN if fp16 overflowed and the step was skipped."""
    outputs: list[Floats]
    """What the forward pass gave for each example."""
