"""SIGINT and SIGTERM: the first asks for a checkpoint and an exit, and the second does not ask."""

import os
import signal
from contextlib import suppress


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        self.patient = False
        """There is progress to save. Until then, one signal is enough."""

    def install(self) -> None:
        """Again after Ray starts, since it sets a handler of its own."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        if self.received or not self.patient:
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, signal.SIG_IGN)  # Nothing may interrupt the cleaning up.
            raise SystemExit(128 + number)
        self.received = number
        with suppress(OSError):  # Ctrl-C also ends a `tee` that the output goes to.
            os.write(2, b"\nSaving after this step, then stopping. Signal again to stop at once.\n")
