"""Rows that would exhaust a tokenizer's memory, or the stack of whatever walks them."""

from typing import Any

from actors.bridge.messages import as_text
from actors.types.transcript import Prompt, Reply
from orchestrator.data.records import BadRow

MAX_TEXT_BYTES = 16 * 2**20
"""A tokenizer takes some 200 times as much memory."""
MAX_DEPTH = 256


class Oversized(BadRow):
    """A row beyond a limit, whatever the model."""


def too_deep() -> Oversized:
    return Oversized(f"is nested deeper than the limit of {MAX_DEPTH} levels")


def size_of(text: Prompt | Reply) -> int:
    """In bytes."""
    turns = [text] if isinstance(text, str | dict) else text
    texts = (turn if isinstance(turn, str) else as_text(turn) for turn in turns)
    return sum(len(each.encode(errors="replace")) for each in texts)


def require_short(what: str, text: Prompt | Reply) -> None:
    if (size := size_of(text)) > MAX_TEXT_BYTES:
        raise Oversized(
            f"{what} has {size / 2**20:.1f} MiB of text, and the limit is "
            f"{MAX_TEXT_BYTES >> 20} MiB. Shorten it, or remove the row"
        )


def require_shallow(record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return
    raise too_deep()
