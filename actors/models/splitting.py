"""Sequence parallelism as a model sees it: a packed row, split evenly over a group of ranks.

Each rank runs the layers and the head on its own shard of the row. Only attention sees all of it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from actors.models.ragged import upload
from actors.types.transcript import Ints

T = TypeVar("T")
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values -> their result. All are [1, tokens, heads, width]."""


class SequenceGroup:
    """The ranks that share each row, and make the same calls. As it stands, one rank alone."""

    rank, size = 0, 1

    def pool(self, items: Sequence[T]) -> tuple[Sequence[T], range]:
        """Every rank's items in turn, and where this rank's lie among them."""
        return items, range(len(items))

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention over the whole row, from this rank's shard and for it."""
        return attention(query, key, value)

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. Its gradient is the sum of theirs."""
        return tensor


ALONE = SequenceGroup()


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's part of a row."""

    group: SequenceGroup
    tokens: slice
    holds: Ints
    """Which of the row's reads lie in it."""
    reads: Ints
    """Where in the shard they lie."""
    all_reads: int

    @classmethod
    def of(cls, group: SequenceGroup, length: int, reads: Ints) -> Self:
        """The group's size divides the row's `length`."""
        size = length // group.size
        start = group.rank * size
        holds = np.flatnonzero(reads // size == group.rank).astype(np.int32)
        return cls(group, slice(start, start + size), holds, reads[holds] - start, len(reads))

    def joined(self, *outputs: Tensor) -> tuple[Tensor, ...]:
        """From outputs at this shard's reads to those at all the row's.

        They travel as one tensor, so that every rank's backward pass has the same exchange,
        whichever of them its loss used.
        """
        if self.group.size == 1:
            return outputs
        own = torch.stack(outputs, 1)
        at = upload(self.holds, own.device, torch.long)
        whole = own.new_zeros(self.all_reads, *own.shape[1:]).index_copy(0, at, own)
        return self.group.add_up(whole).unbind(1)


def common_heads(config: Any) -> int:
    """The largest number that divides every layer's count of attention heads."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return math.gcd(*np.ravel([getattr(layer, "num_attention_heads", 1) for layer in layers]))
