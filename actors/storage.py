"""Whole files in, and ranges of bytes out: all that a checkpoint asks of where it is kept."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

Location = Path
"""A file or a folder. Workers only join names to it with `/`, and print it."""


def write(file: Location, blocks: Callable[[], Iterable[bytes | memoryview]]) -> None:
    """Durably, and making its folder. `blocks` is called anew for each attempt."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        stream.writelines(blocks())
        stream.flush()
        os.fsync(stream.fileno())


def read(file: Location, start: int, size: int) -> bytes:
    """Fewer bytes where the file ends."""
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(size)


def size(file: Location) -> int:
    return file.stat().st_size


def names(folder: Location) -> list[str]:
    """Of its entries, in order. A folder that does not exist has none."""
    return sorted(entry.name for entry in folder.glob("*"))
