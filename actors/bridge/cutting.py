"""Shortening a prompt to a token budget: old turns go first, then the oldest text."""

from bisect import bisect_left
from collections.abc import Callable

from actors.bridge.transcript import Message


def shorten(messages: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """The most of `messages` that fits. If nothing does, their last turn with no text left.

    Text is cut before the template is applied, so the markup around it stays whole.
    """
    # Templates want a conversation to open with the user, so it is cut only there.
    openings = [index for index, turn in enumerate(messages) if turn["role"] == "user"] or [0]
    first = bisect_left(openings, True, key=lambda index: fits(_from_turn(messages, index)))
    if first < len(openings):
        return _from_turn(messages, openings[first])
    last = _from_turn(messages, openings[-1])
    characters = range(sum(len(turn["content"]) for turn in last))
    return _without(last, bisect_left(characters, True, key=lambda n: fits(_without(last, n))))


def _from_turn(messages: list[Message], first: int) -> list[Message]:
    return [turn for i, turn in enumerate(messages) if i >= first or turn["role"] == "system"]


def _without(messages: list[Message], characters: int) -> list[Message]:
    kept: list[Message] = []
    for turn in messages:
        kept.append({**turn, "content": turn["content"][characters:]})
        characters = max(0, characters - len(turn["content"]))
    return kept
