"""Encoding a batch for a role that may be unable to fit some of it."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from actors.bridge.codec import ContextOverflow
from actors.errors import RunError
from actors.types.trajectory import Dropped
from actors.types.transcript import Transcript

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
