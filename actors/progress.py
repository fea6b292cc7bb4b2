"""How a worker shows that a long call is slow, and not hung."""

import os

_file: int | None = None


def watch_progress() -> str:
    """The path of a file whose time of modification is that of this process's last progress."""
    global _file
    _file = os.memfd_create("progress")
    return f"/proc/{os.getpid()}/fd/{_file}"


def report_progress() -> None:
    """Call it when a piece of work has ended. The role's `timeout` then starts anew."""
    if _file is not None:
        os.utime(_file)
