"""What an engine has to know of an episode, to sample its next turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from actors.types.episode import Ask
from actors.types.transcript import Cue, Ints, Transcript


@dataclass(frozen=True, slots=True, eq=False)
class Context:
    """Engines keep nothing between turns, so any of them may sample any turn."""

    cue: Cue
    """With its sequence's tools, also where it continues a turn."""
    ids: Ints
    """[tokens] All that was shown and sampled, up to the end of the turn that it continues."""
    previous: Transcript | None = None
    """That turn."""

    @classmethod
    def of(cls, ask: Ask, turns: Mapping[int, Transcript]) -> Self:
        """`turns` are those that were sampled so far, by number."""
        if ask.after is None:
            return cls(Cue(ask.observed, ask.tools), np.empty(0, np.int32))
        first = previous = turns[ask.after]
        parts = [first.action_ids, first.prompt_ids]
        while first.after is not None:
            first = turns[first.after]
            parts += first.action_ids, first.prompt_ids
        observed = ask.observed
        if isinstance(observed, str):
            observed = [{"role": "user", "content": observed}]
        return cls(Cue(observed, first.tools, ask.after), np.concatenate(parts[::-1]), previous)
