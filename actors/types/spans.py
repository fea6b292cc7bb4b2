"""Stretches of a response on whose edges the policy's and the reference's tokens agree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from actors.types.transcript import Floats, Ints

UNSEEN_LOG_RATIO = 1.0
"""Of an action that the reference cannot see. Its own log-prob would earn reward, and so would 0:
a chance p of such actions lowers the others' expected log-ratio by -(1 - p) log(1 - p), at most p.
"""


@dataclass(frozen=True, slots=True, eq=False)
class Spans:
    actions: Ints
    """[actions] The action that closes the span of each action."""
    reads: Ints
    """[reads] The action that closes the span of each of the reference's tokens."""
    unseen: Ints
    """[unseen actions] Those that spell no text and that no terminator answers, and odd splits."""
    shared: bool = False
    """The reference read the sampled ids themselves."""

    @classmethod
    def identity(cls, count: int) -> Self:
        """For a shared vocabulary, where every action is a span."""
        each = np.arange(count, dtype=np.int32)
        return cls(each, each, unseen=np.empty(0, np.int32), shared=True)

    @classmethod
    def between(cls, action_ends: Ints, token_ends: Ints, tokens: int) -> Self:
        """Match two splits of one text by the byte offsets at which their parts end.

        A token's end is -1 where it has no place in the text. Of the reference's `tokens`, those
        beyond `token_ends` are its terminator, which goes to the last action.
        """
        (placed,) = np.nonzero(token_ends >= 0)
        edges, before_edge = np.append(0, token_ends[placed]), np.append(0, placed + 1)
        edge = np.searchsorted(edges, action_ends, side="right") - 1
        closes, closed = edges[edge] == action_ends, before_edge[edge]
        closes[-1:], closed[-1:] = True, tokens
        closers = np.flatnonzero(closes).astype(np.int32)
        unseen = np.diff(action_ends, prepend=0) == 0
        unseen[-1:] &= tokens == len(token_ends)
        return cls(
            actions=np.repeat(closers, np.diff(closers, prepend=-1)),
            reads=np.repeat(closers, np.diff(closed[closers], prepend=0)),
            unseen=np.flatnonzero(unseen).astype(np.int32),
        )

    @classmethod
    def joined(cls, turns: Sequence[Self]) -> Self:
        """Over the actions of all turns. No span reaches from one turn into the next."""
        if len(turns) == 1:
            return turns[0]
        starts = np.cumsum([0, *(len(turn.actions) for turn in turns[:-1])], dtype=np.int32)
        placed = list(zip(turns, starts, strict=True))
        return cls(
            actions=np.concatenate([turn.actions + start for turn, start in placed]),
            reads=np.concatenate([turn.reads + start for turn, start in placed]),
            unseen=np.concatenate([turn.unseen + start for turn, start in placed]),
            shared=turns[0].shared,
        )

    def charging(self, odd: Ints) -> Self:
        """The reference cannot see how a text was split, so these actions count as unseen too."""
        return replace(self, unseen=np.union1d(self.unseen, odd).astype(np.int32))

    def log_ratios(self, policy_logprobs: Floats, reference_logprobs: Floats) -> Floats:
        """[actions], [reads] -> [actions]. A span's log-ratio lands on its last action."""
        count = len(self.actions)
        seen = policy_logprobs.copy()
        seen[self.unseen] = 0
        policy = np.bincount(self.actions, seen, count)
        reference = np.bincount(self.reads, reference_logprobs, count)
        ratios = (policy - reference).astype(np.float32)
        ratios[self.unseen] += UNSEEN_LOG_RATIO
        return ratios
