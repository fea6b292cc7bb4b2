"""Work on a step's arrays that needs no model, spread over the CPUs of a trainer's ranks."""

from collections.abc import Sequence
from typing import Any, TypeVar

from actors.types.held import Held
from actors.types.sample import Sample
from orchestrator.cluster.trainers import TrainerGroup

T = TypeVar("T")

CHUNK_TOKENS = 2**22
"""About 200 MB of trajectories."""


def chunks(batch: Sequence[Sample]) -> list[slice]:
    """Of whole groups. They do not depend on the number of ranks, so neither does any rounding."""
    found, start, tokens = [], 0, 0
    for index, each in enumerate(batch):
        if tokens >= CHUNK_TOKENS and each.key[:2] != batch[index - 1].key[:2]:
            found.append(slice(start, index))
            start, tokens = index, 0
        tokens += each.tokens
    return [*found, slice(start, None)]


async def compute(ranks: TrainerGroup[Any], work: Sequence[Held[T]]) -> list[T]:
    """Have the ranks work these out, one a call. That needs no device, and so takes no turn."""
    results = list[T]()
    for first in range(0, len(work), ranks.size):
        results += await ranks.scatter(lambda _, own: own.get(), work[first : first + ranks.size])
    return results
