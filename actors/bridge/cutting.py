"""Shortening a prompt to a token budget: old turns go first, then the oldest text."""

from bisect import bisect_left
from collections.abc import Callable

from actors.bridge.messages import SYSTEM_ROLES
from actors.types.transcript import Message


def shorten(messages: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """The most of `messages` that fits. If nothing does, their last turn with no text left.

    Text is cut before the template is applied, so the markup around it stays whole.
    """
    # Templates want a conversation to open with the user, so it is cut only there.
    openings = [index for index, turn in enumerate(messages) if turn["role"] == "user"] or [0]
    # After the last question, a call goes together with its results.
    question = openings[-1]
    calls = [i for i, turn in enumerate(messages) if i > question and "tool_calls" in turn]
    cuts = [(first, first) for first in openings] + [(question, call) for call in calls[1:]]
    least = bisect_left(cuts, True, key=lambda cut: fits(_from_turn(messages, *cut)))
    if least < len(cuts):
        return _from_turn(messages, *cuts[least])
    last = _from_turn(messages, *cuts[-1])
    characters = range(sum(len(turn["content"]) for turn in last))
    return _without(last, bisect_left(characters, True, key=lambda n: fits(_without(last, n))))


def _from_turn(messages: list[Message], question: int, first: int) -> list[Message]:
    return [
        turn
        for index, turn in enumerate(messages)
        if index >= first or index == question or turn["role"] in SYSTEM_ROLES
    ]


def _without(messages: list[Message], characters: int) -> list[Message]:
    kept: list[Message] = []
    for turn in messages:
        kept.append({**turn, "content": turn["content"][characters:]})
        characters = max(0, characters - len(turn["content"]))
    return kept
