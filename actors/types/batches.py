"""What the driver and a trainer hand each other: ragged, with one record for each example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from actors.types.transcript import Reply, Row, Transcript

T = TypeVar("T")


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


def weighted(examples: Sequence[T], weights: Sequence[float]) -> list[Weighted[T]]:
    return list(map(Weighted, examples, weights))


@dataclass(frozen=True, slots=True, eq=False)
class Update(Generic[T]):
    """One rank's account of one optimizer step."""

    sums: Mapping[str, float]
    """This rank's part of each weighted mean, such as the loss. Ranks add up."""
    grad_norm: float
    """Of the whole gradient, before clipping. NaN if fp16 overflowed and the step was skipped."""
    outputs: list[T]
    """What the forward pass gave for each example."""
