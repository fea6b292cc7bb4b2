"""Encoding a batch for a role that may be unable to fit some of it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from actors.bridge.codec import ContextOverflow
from actors.errors import RunError
from actors.types.trajectory import Counts, Dropped
from actors.types.transcript import Tokens, Transcript

T = TypeVar("T")


def cross(
    role: str,
    encode: Callable[[Transcript], T],
    transcripts: Sequence[Transcript],
    on_overflow: str,
) -> tuple[dict[int, T], dict[int, Dropped], float]:
    """By index, the encodings of those that fit and the drops. Then the seconds that each took."""
    began = time.perf_counter()
    encoded, dropped = {}, {}
    for index, transcript in enumerate(transcripts):
        try:
            encoded[index] = encode(transcript)
        except ContextOverflow as overflow:
            if on_overflow == "fail":
                raise RunError(
                    f"{overflow}. To leave such samples out, set {role}.on_overflow=drop."
                ) from None
            dropped[index] = Dropped(role, str(overflow))
    return encoded, dropped, (time.perf_counter() - began) / max(len(transcripts), 1)


def total_counts(sequences: Sequence[Tokens], seconds: float) -> Counts:
    """What one episode's crossing cost. However often it was cut, it is one cut sample."""
    total: Counter[str] = Counter()
    for tokens in sequences:
        total.update(tokens.counts)
    return {**total, "cut": min(total["cut"], 1), "seconds": seconds}
