"""Work on a step's arrays that needs no model, spread over the CPUs of a trainer's ranks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from actors.types.sample import Sample
from orchestrator.cluster.trainers import TrainerGroup

A = TypeVar("A")
T = TypeVar("T")

CHUNK_TOKENS = 2**21
"""About 100 MB of trajectories."""


def chunks(batch: Sequence[Sample]) -> list[slice]:
    """Of whole groups. They do not depend on the number of ranks, so neither does any rounding."""
    found, start, tokens = [], 0, 0
    for index, each in enumerate(batch):
        if tokens >= CHUNK_TOKENS and each.key[:2] != batch[index - 1].key[:2]:
            found.append(slice(start, index))
            start, tokens = index, 0
        tokens += each.tokens
    return [*found, slice(start, None)]


async def spread(
    ranks: TrainerGroup[Any], function: Callable[[A], T], arguments: Sequence[A]
) -> list[T]:
    """One call for each argument. It needs no device, and so takes no turn."""
    results = list[T]()
    for first in range(0, len(arguments), ranks.size):
        shares = arguments[first : first + ranks.size]
        results += await ranks.scatter(lambda _, argument: function(argument), shares)
    return results
