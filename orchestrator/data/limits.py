"""Rows that would exhaust a tokenizer's memory, or the stack of whatever walks them."""

from typing import Any

from actors.bridge.messages import as_text
from actors.types.transcript import Prompt, Reply
from orchestrator.data.records import BadRow

MAX_TEXT_BYTES = 4 * 2**20
"""About a million tokens. A tokenizer takes some 200 times as much memory."""
MAX_DEPTH = 64


class Oversized(BadRow):
    """A row beyond a limit, whatever the model."""


def too_deep() -> Oversized:
    return Oversized(f"is nested deeper than the limit of {MAX_DEPTH} levels")


def require_short(what: str, text: Prompt | Reply) -> None:
    turns = [text] if isinstance(text, str | dict) else text
    texts = (turn if isinstance(turn, str) else as_text(turn) for turn in turns)
    if (size := sum(len(each.encode(errors="replace")) for each in texts)) > MAX_TEXT_BYTES:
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
