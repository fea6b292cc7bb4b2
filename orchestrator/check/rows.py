"""Naming many rows in one message."""

from collections.abc import Sequence

_SHOWN = 5


def some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
