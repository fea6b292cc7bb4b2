"""SIGINT, SIGTERM and SIGHUP: the first asks for a checkpoint and an exit, a second insists."""

import os
import signal
import time
from contextlib import suppress

from orchestrator.telemetry import terminal

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GRACE = 15.0
"""Seconds after a signal for which a step may go on sampling and scoring."""
_ECHO = 1.0  # Seconds in which a further SIGTERM is part of the same request.


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        self.patient = False
        """There is progress to save. Until then, one signal is enough."""
        self._received_at = 0.0

    @property
    def overdue(self) -> bool:
        """Whoever sent the signal may not wait much longer."""
        return bool(self.received) and time.monotonic() - self._received_at > GRACE

    def install(self) -> None:
        """Again after Ray starts, since it sets a handler of its own."""
        nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in _SIGNALS:
            if not (nohup and number == signal.SIGHUP):
                signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            terminal.leave_closed_terminal()
        if self.received and self._is_echo(number):
            return
        if self.received or not self.patient:
            for each in _SIGNALS:
                signal.signal(each, signal.SIG_IGN)  # Nothing may interrupt the cleaning up.
            raise SystemExit(128 + number)
        self._received_at = time.monotonic()
        self.received = number
        with suppress(OSError):  # Ctrl-C also ends a `tee` that the output goes to.
            os.write(2, b"\nSaving after this step, then stopping. Signal again to stop at once.\n")

    def _is_echo(self, number: int) -> bool:
        """A hang-up comes from the shell and the kernel. `timeout` signals us, then our group."""
        soon = time.monotonic() - self._received_at < _ECHO
        return number == signal.SIGHUP or (number == signal.SIGTERM and soon)
