"""Playing an episode through the bridge, as the driver and an engine do."""

from dataclasses import replace
from typing import NamedTuple

from actors.bridge import Row, Transcript
from actors.types.context import Context
from actors.types.episode import Ask


class Move(NamedTuple):
    after: int | None
    observed: str | list
    actions: list
    message: dict | None = None
    """What a parser made of the actions."""


def chain(*turns):
    """Moves that each continue the one before."""
    return [Move(n - 1 if n else None, *turn) for n, turn in enumerate(turns)]


def play(codec, moves, tools=(), row=None):
    """The episode, and the ids that an engine was given for each turn."""
    row, turns, shown = row or Row("The data's prompt"), {}, []
    for number, (after, observed, actions, message) in enumerate(moves):
        context = Context.of(Ask(number, after, observed, tools if after is None else ()), turns)
        shown.append(codec.encode_context(context).ids.tolist())
        turn = codec.transcript(row, shown[-1], actions, context)
        turns[number] = replace(turn, turn=message) if message else turn
    return Transcript.joined(turns), shown


def read(sequences):
    """In turn order, for each read: the ids up to it, and the id after it if there is one."""
    found = []
    for tokens in sequences:
        turns = [each.turn for each in tokens.stretches for _ in range(each.reads)]
        ids = tokens.ids.tolist()
        found += [
            (turn, ids[: at + 1], ids[at + 1 : at + 2])
            for turn, at in zip(turns, tokens.reads, strict=True)
        ]
    return [each[1:] for each in sorted(found, key=lambda each: each[0])]


def as_sampled(moves, shown):
    """What `read` should give for the policy."""
    return [
        (prompt + move.actions[:n], [action])
        for move, prompt in zip(moves, shown, strict=True)
        for n, action in enumerate(move.actions)
    ]
