"""A subprocess's stderr, passed on to ours while its end is kept for an error message."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_KEPT = 65536  # Bytes, which is also what a pipe holds.


class StderrTail:
    def __init__(self) -> None:
        self._kept = b""
        self._pipe: int | None = None

    @contextmanager
    def capturing(self) -> Iterator[TextIO]:
        """Gives the file for one subprocess to write to."""
        loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()
        os.set_blocking(reading, False)
        self._kept, self._pipe = b"", reading
        loop.add_reader(reading, self._read, reading)
        with os.fdopen(writing, "w") as file:
            try:
                yield file
            finally:
                self._read(reading)
                loop.remove_reader(reading)
                os.close(reading)
                if self._pipe == reading:
                    self._pipe = None

    def text(self) -> str:
        """Of the latest subprocess."""
        if self._pipe is not None:
            self._read(self._pipe)
        return self._kept.decode(errors="replace")

    def _read(self, pipe: int) -> None:
        with suppress(OSError):
            data = os.read(pipe, _KEPT)
            if pipe == self._pipe:
                self._kept = (self._kept + data)[-_KEPT:]
            os.write(2, data)
