"""Encoding a batch for a role that may be unable to fit some of it."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from actors.bridge.codec import ContextOverflow
from actors.errors import RunError
from actors.types.transcript import Transcript

T = TypeVar("T")


def cross(
    role: str,
    encode: Callable[[Transcript], T],
    transcripts: Sequence[Transcript],
    on_overflow: str,
) -> tuple[dict[int, T], float]:
    """The encodings of the transcripts that fit, by index, and the seconds that each took."""
    began = time.perf_counter()
    encoded = {}
    for index, transcript in enumerate(transcripts):
        try:
            encoded[index] = encode(transcript)
        except ContextOverflow as overflow:
            if on_overflow == "fail":
                raise RunError(
                    f"{overflow}. To leave such samples out, set {role}.on_overflow=drop."
                ) from None
    return encoded, (time.perf_counter() - began) / max(len(transcripts), 1)
