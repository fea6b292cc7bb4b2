"""How a worker shows that a long call is slow, and not hung."""

import os

from actors.memfd import MemoryFile

_file: MemoryFile | None = None


def watch_progress() -> str:
    """The path of a file whose time of modification is that of this process's last progress."""
    global _file
    _file = MemoryFile("progress")
    return str(_file.path)


def report_progress() -> None:
    """Call it when a piece of work has ended. The role's `timeout` then starts anew."""
    if _file is not None:
        os.utime(_file.stream.fileno())
