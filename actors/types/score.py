"""A rewarder's answer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

MAX_REASON = 2000  # Characters


@dataclass(frozen=True)  # Slots would make it slow to pickle.
class Score:
    """What one rewarder made of one transcript."""

    value: float | None = None
    """None without an error means that the rewarder does not apply."""
    error: str | None = None
    """Why there is no value."""
    overflow: bool = False
    """The error is that the response does not fit, so `on_overflow` decides and not `on_error`."""
    counts: Mapping[str, float] = field(default_factory=dict)
    """Summed into the metrics. Keys that start with `logs/` are averaged instead."""
    reason: str | None = None
    """Why the score is what it is, for a person to read. A long one loses its middle."""

    def __post_init__(self) -> None:
        if self.reason is not None:
            # JSON can spell half a surrogate pair, which no file takes.
            reason = str(self.reason).encode(errors="replace").decode()
            if len(reason) > MAX_REASON:
                kept = (MAX_REASON - len(" ... ")) // 2
                reason = f"{reason[:kept]} ... {reason[-kept:]}"
            object.__setattr__(self, "reason", reason)

    @classmethod
    def of(
        cls, found: object, counts: Mapping[str, float] | None = None, reason: str | None = None
    ) -> Self:
        """The score for what foreign code or a server gave, which may not be a number."""
        counts = counts or {}
        if (number := as_number(found)) is None:
            error = f"the score is {found!r:.80}, not a finite number"
            return cls(error=error, counts=counts, reason=reason)
        return cls(number, counts=counts, reason=reason)


def as_number(found: Any) -> float | None:
    """A finite number as a float, also out of a one-element list, array or tensor. Else None."""
    if type(found) is float:
        return found if math.isfinite(found) else None
    if hasattr(found, "tolist"):
        found = found.tolist()
    if isinstance(found, list) and len(found) == 1:
        return as_number(found[0])
    try:
        return float(found) if isinstance(found, Real) and math.isfinite(found) else None
    except OverflowError:
        return None
