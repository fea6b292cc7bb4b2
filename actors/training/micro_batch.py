"""One forward pass of a trainer, and the part of its output that is this rank's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from actors.models.ragged import turn_order, upload
from actors.types.transcript import Ints, Tokens

# ZeRO needs the same number of passes on every rank, so a rank that has run out runs this.
FILLER = [Tokens(np.zeros(2, np.int32), 1, np.zeros(1, np.int32))]


@dataclass(frozen=True, eq=False)
class MicroBatch:
    sequences: Sequence[Tokens]
    """All that go through the model. Under sequence parallelism, other ranks' too."""
    indices: list[int]
    """Of this rank's examples among them, as it was given them. It alone computes their loss."""
    lengths: list[int]
    """The reads of each of those."""
    _order: Ints | None

    @classmethod
    def of(cls, examples: Sequence[Sequence[Tokens]], chosen: Sequence[int], own: range) -> Self:
        """Of the `chosen` examples. Those in `own` are this rank's."""
        batch = [examples[index] for index in chosen]
        lengths = np.array([sum(len(tokens.reads) for tokens in each) for each in batch], int)
        mine = np.array([index in own for index in chosen], bool)
        order = turn_order(batch)
        if not mine.all():
            every = np.arange(lengths.sum(), dtype=np.int32) if order is None else order
            order = every[mine.repeat(lengths)]
        sequences = [tokens for each in batch for tokens in each] or FILLER
        indices = [own.index(index) for index in chosen if index in own]
        return cls(sequences, indices, lengths[mine].tolist(), order)

    def own(self, output: Tensor) -> Tensor:
        """From one number for each read, to those of this rank's examples, each in turn order."""
        if self._order is None:
            return output
        return output[upload(self._order, output.device, torch.long)]
