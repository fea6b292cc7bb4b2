"""Files in memory that have no name, and end with the process that holds them open."""

import ctypes
import os
from pathlib import Path

_CLOSE_ON_EXEC = 1


class MemoryFile:
    def __init__(self, label: str) -> None:
        # conda's Python is built against a libc too old to give it `os.memfd_create`.
        descriptor = ctypes.CDLL(None).memfd_create(label.encode(), _CLOSE_ON_EXEC)
        self.stream = os.fdopen(descriptor, "rb")
        self.path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        """For any process of this node, while this object lives."""

    def __del__(self) -> None:
        self.stream.close()
