"""How a micro-batch's sequences are laid out as one input: padded rows, or one packed row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from actors.models.batching import SHORTEST_SHARED_PROMPT, by_prompt
from actors.models.ragged import upload
from actors.types.transcript import Ints, Tokens


def needed_ids(sequence: Tokens) -> Ints:
    """The ids that a causal model must see: those after the last read change no output."""
    return sequence.ids[: sequence.reads.max(initial=0) + 1]


def pad(rows: Sequence[Ints], pad_id: int, device: torch.device) -> dict[str, Tensor]:
    """Model inputs of shape [rows, longest]. Padding on the right leaves positions as they are."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id)
    ids[mask] = np.concatenate(rows)
    return {
        "input_ids": upload(ids, device, torch.long),
        "attention_mask": upload(mask, device, torch.long),
    }


@dataclass(frozen=True, slots=True)
class Segment:
    """A run of tokens that attend to themselves and to all of one earlier segment."""

    start: int
    length: int
    prompt: int | None = None
    """Index of that earlier segment."""


@dataclass(frozen=True, eq=False)
class Packing:
    """Sequences joined into one row, without padding."""

    segments: list[Segment]
    ids: Tensor
    """[1, tokens]"""
    positions: Tensor
    """[1, tokens] Each token's position in its own sequence."""
    reads: Ints
    """[reads] Where in the row each read of each sequence lies."""
    lengths: Tensor
    """[1, tokens] The whole length of each token's sequence; of the longest one that shares it."""

    @property
    def inputs(self) -> dict[str, Tensor]:
        # Without a mask, transformers would infer a packing of its own.
        mask = torch.ones_like(self.ids)
        return {"input_ids": self.ids, "position_ids": self.positions, "attention_mask": mask}

    @property
    def spans(self) -> list[range]:
        """The positions that each segment covers."""
        before = [0 if s.prompt is None else self.segments[s.prompt].length for s in self.segments]
        return [range(at, at + s.length) for at, s in zip(before, self.segments, strict=True)]

    @classmethod
    def of(
        cls, sequences: Sequence[Tokens], share_prompts: bool, device: torch.device, shards: int = 1
    ) -> Self:
        """A last segment, which nobody reads, fills the row up to a multiple of `shards`."""
        needed = [needed_ids(sequence) for sequence in sequences]
        segments: list[Segment] = []
        ids, positions, lengths, reads = [], [], [], {}

        def append(tokens: Ints, first: int, whole: int, prompt: int | None = None) -> int:
            start = segments[-1].start + segments[-1].length if segments else 0
            if len(tokens):
                segments.append(Segment(start, len(tokens), prompt))
                ids.append(tokens)
                positions.append(np.arange(first, first + len(tokens)))
                lengths.append(np.full(len(tokens), whole))
            return start

        for group in by_prompt(sequences):
            longest = max(group, key=lambda i: len(needed[i]))
            shared = min(sequences[longest].prompt_length, len(needed[longest]))
            if not share_prompts or len(group) == 1 or shared < SHORTEST_SHARED_PROMPT:
                shared = 0
            prompt = len(segments) if shared else None
            prompt_start = append(needed[longest][:shared], 0, len(sequences[longest].ids))
            for i in group:
                start = append(needed[i][shared:], shared, len(sequences[i].ids), prompt)
                at = sequences[i].reads
                reads[i] = np.where(at < shared, prompt_start + at, start + at - shared)
        spare = -sum(map(len, ids)) % shards
        append(np.zeros(spare, np.int32), 0, spare)

        ids_row, positions_row, lengths_row = (
            upload(np.concatenate(parts)[None], device, torch.long)
            for parts in (ids, positions, lengths)
        )
        every_read = np.concatenate([reads[i] for i in range(len(sequences))])
        return cls(segments, ids_row, positions_row, every_read, lengths_row)
