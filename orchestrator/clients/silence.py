"""Showing that a role waits for its server."""

import asyncio
from collections.abc import Callable, Iterable

from actors.types.trajectory import Key

SLOW_CALL = 15.0  # Seconds


class Silence:
    """Warns when no result comes. A worker waits out an outage, so the user would see nothing."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._name, self._warn = name, warn
        self._usual = SLOW_CALL
        """Seconds after which silence suggests that the server is down."""
        self._sent: dict[Key, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def sent(self, keys: Iterable[Key]) -> None:
        loop, name = asyncio.get_running_loop(), self._name
        self._sent |= dict.fromkeys(keys, loop.time())
        self._timer = self._timer or loop.call_later(
            self._usual,
            self._warn,
            f"{name} has waited {self._usual:.0f} s for its server. If that is down, the logs say "
            f"so, and the run waits for up to {name}.wait_for_server.",
        )

    def answered(self, keys: Iterable[Key]) -> None:
        if sent := [self._sent.pop(key) for key in keys]:
            self._usual = max(SLOW_CALL, 3 * (asyncio.get_running_loop().time() - min(sent)))
            self._stop()
            if self._sent:  # Another worker may wait on.
                self.sent(())

    def forget(self) -> None:
        self._sent.clear()
        self._stop()

    def _stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
