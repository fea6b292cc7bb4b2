"""Which trainer rank sends weights to which receiver."""

from collections.abc import Sequence
from typing import NamedTuple

Device = tuple[str, str]
"""A node, and one of its GPUs."""


class Line(NamedTuple):
    """One rank's receivers, by their indices."""

    local: list[int]
    """On the rank's own GPU."""
    broadcast: list[int]


def wire(trainers: Sequence[Device | None], receivers: Sequence[Device | None]) -> list[Line]:
    """A receiver takes from the rank on its own GPU, and else from rank 0. None is a CPU."""
    lines = [Line([], []) for _ in trainers]
    for index, device in enumerate(receivers):
        if device is not None and device in trainers:
            lines[trainers.index(device)].local.append(index)
        else:
            lines[0].broadcast.append(index)
    return lines
