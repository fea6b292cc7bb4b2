"""Joining, comparing and cutting runs of ids."""

import numpy as np
from numpy.typing import ArrayLike

from actors.types.transcript import Ints


def join(*parts: ArrayLike) -> Ints:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])


def common_length(first: Ints, second: Ints) -> int:
    """How many leading ids two sequences share."""
    length = min(len(first), len(second))
    return int(np.argmax(np.append(first[:length] != second[:length], True)))


def drop_oldest(ids: Ints, budget: int, keep: int) -> Ints:
    """At most `budget` ids: the first `keep`, if that leaves room, and then the latest."""
    if len(ids) <= budget:
        return ids
    keep = min(keep, budget - 1)
    return join(ids[:keep], ids[len(ids) - budget + keep :])


def predicting(start: int, count: int) -> Ints:
    """[count] The positions whose next tokens are the `count` from `start` on."""
    return np.arange(start - 1, start - 1 + count, dtype=np.int32)
