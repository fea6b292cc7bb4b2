"""Whether a server is down, and whether it is still worth waiting for."""

import logging
import time

logger = logging.getLogger(__name__)

WAIT_SECONDS = 600.0
FIRST_WAIT_SECONDS = 180.0
"""For a server that has never answered. It may be starting, or its address may be wrong."""
QUIET_SECONDS = 5.0
"""A shorter outage is not worth a line in the log."""


class Outage:
    """Lasts from a request that finds the server unavailable until the server next answers."""

    def __init__(self, name: str, url: str, wait: float | None) -> None:
        self._name, self._url, self._wait = name, url, wait
        self._start: float | None = None
        self._announced = False
        self.answers = 0
        """How often the server has answered."""

    @property
    def limit(self) -> float:
        """Seconds to wait."""
        if self._wait is not None:
            return self._wait
        return WAIT_SECONDS if self.answers else FIRST_WAIT_SECONDS

    def end(self) -> None:
        if self._announced:
            logger.warning("%s: %s answers again", self._name, self._url)
        self._start, self._announced = None, False
        self.answers += 1

    def extend(self, reason: str) -> bool:
        """Note one more failure, and say whether to keep waiting."""
        now = time.monotonic()
        self._start = now if self._start is None else self._start
        if now - self._start >= self.limit:
            return False
        if not self._announced and now - self._start >= min(QUIET_SECONDS, self.limit / 4):
            self._announced = True
            logger.warning(
                f"{self._name}: {self._url} is unavailable ({reason}). "
                f"Waiting up to {self.limit:g} s, by {self._name}.wait_for_server"
            )
        return True

    def advice(self) -> str:
        setting = f"{self._name}.wait_for_server"
        if not self.limit:
            return f"To wait for a server that is down, set {setting}"
        if not self.answers:
            return f"It never answered in {self.limit:g} s. Check the address, or raise {setting}"
        return f"It has been down for over {self.limit:g} s. To wait longer, raise {setting}"
