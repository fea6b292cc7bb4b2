"""Finds the turn that an agent's request continues, from the history that it sends back."""

import json
from dataclasses import dataclass

import xxhash

from actors.types.transcript import Message, Tools


@dataclass
class _Said:
    turn: int
    continued: bool = False


class History:
    def __init__(self) -> None:
        self._turns: dict[bytes, list[_Said]] = {}

    def add(self, turn: int, messages: list[Message], tools: Tools) -> None:
        """`messages` end with that turn."""
        self._turns.setdefault(_digest(messages, tools), []).append(_Said(turn))

    def find(self, messages: list[Message], tools: Tools) -> tuple[int | None, list[Message]]:
        """The turn and the messages since, or else None and all the messages."""
        ends = (i + 1 for i, message in enumerate(messages) if message["role"] == "assistant")
        end = max(ends, default=0)
        alike = self._turns.get(_digest(messages[:end], tools))
        if not alike or end == len(messages):
            return None, messages
        # Two branches may have said the same, and each then gets one continuation.
        said = next((each for each in alike if not each.continued), alike[-1])
        said.continued = True
        return said.turn, messages[end:]


def _digest(messages: list[Message], tools: Tools) -> bytes:
    """Of what was said. Clients drop reasoning, rename calls and trim text, to no new meaning."""
    said = [
        (each["role"], each["content"].strip(), [c["function"] for c in each.get("tool_calls", [])])
        if each["role"] == "assistant"
        else (each["role"], each["content"].strip(), [])
        for each in messages
    ]
    return xxhash.xxh3_128_digest(json.dumps([said, tools], sort_keys=True).encode())
