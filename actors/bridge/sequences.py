"""Laying an episode's turns out as sequences, such that each turn is read once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from actors.bridge.ids import drop_oldest, join
from actors.types.transcript import Ints, Stretch


class EncodedTurn(NamedTuple):
    """One turn in a role's own ids."""

    after: int | None
    shown: Ints
    """The whole prompt, or else what lies between the turn `after` and this one."""
    response: Ints
    reads: Ints
    """Counted from the response's first token, so -1 is the token before it."""
    budget: int
    """The most tokens that may come before the response."""
    cut: bool = False
    raw: bytes = b""
    """The response's bytes, if they were decoded on the way."""


@dataclass
class Draft:
    """A sequence that may still grow."""

    prompt_length: int
    cut: bool
    length: int = 0
    parts: list[Ints] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)

    def extend(self, ids: Ints) -> None:
        self.parts.append(ids)
        self.length += len(ids)


def lay_out(turns: Sequence[EncodedTurn]) -> list[Draft]:
    """A turn extends the sequence that ends with the turn that it continues, if it has room.

    Any other starts a new sequence. No choice depends on a later turn.
    """
    drafts: list[Draft] = []
    ending_with: dict[int | None, Draft] = {}
    firsts: list[EncodedTurn] = []
    uncut: list[int] = []
    for number, turn in enumerate(turns):
        after = turn.after
        firsts.append(turn if after is None else firsts[after])
        before = 0 if after is None else uncut[after] + len(turns[after].response)
        uncut.append(before + len(turn.shown))

        draft = ending_with.pop(after, None)
        if draft and draft.length + len(turn.shown) <= turn.budget:
            draft.extend(turn.shown)
        else:
            draft = _restart(turns, turn, firsts[number], fits=uncut[number] <= turn.budget)
            drafts.append(draft)
        start = draft.length
        draft.extend(turn.response)
        draft.stretches.append(Stretch(number, start, draft.length, len(turn.reads)))
        ending_with[number] = draft
    return drafts


def _restart(
    turns: Sequence[EncodedTurn], turn: EncodedTurn, first: EncodedTurn, fits: bool
) -> Draft:
    """All that comes before the turn's response, or else the prompt and the latest turns.

    Those fill only half of the room, or every later turn would need a sequence of its own.
    """
    budget, prompt = turn.budget, first.shown
    room, latest = (budget - len(prompt)) // 2, list[Ints]()
    while turn.after is not None:
        earlier = turns[turn.after]
        room -= len(earlier.response) + len(turn.shown)
        if room < 0 and latest and not fits:
            break
        latest += turn.shown, earlier.response
        turn = earlier
    ids = join(prompt, *reversed(latest)) if latest else prompt
    kept = len(prompt) if len(ids) <= budget else min(len(prompt), budget // 2)
    draft = Draft(kept, cut=first.cut or not fits)
    draft.extend(drop_oldest(ids, budget, keep=kept))
    return draft
