"""Gauges for Prometheus, which Ray's exporter on the driver's node serves."""

import asyncio
import re
import time
from collections.abc import Mapping
from typing import Any

from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.loggers.logger import Logger

_REFRESH = 1.0  # Seconds. Ray forgets a gauge that has not been set for two of its reports.
_LABELLED = {
    r"time/phase/(?P<phase>.+)": "phase_seconds",
    r"time/role/(?P<role>.+)": "role_seconds",
    r"idle/(?P<role>.+)": "role_idle",
    r"speed/(?P<role>[^/]+)/(.+)": r"role_\2",
    r"bridge/(?P<role>[^/]+)/(.+)": r"bridge_\2",
    r"teacher/(?P<teacher>[^/]+)/(.+)": r"per_teacher_\2",
    r"reward/(?P<rewarder>[^/]+)/logs/(?P<key>.*)": "rewarder_log",
    r"reward/(?P<rewarder>[^/]+)/(.+)": r"rewarder_\2",
    r"reward/(?!(?:mean|std|dropped|unscored)$)(?P<rewarder>.+)": "rewarder_score",
    r"eval/(?P<figure>.+)": "eval",
}
"""The names that users choose, and those that a query sums over, become labels."""


class Prometheus(Logger):
    """It is first told anything once Ray has started, and from the driver's event loop."""

    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        self._run = str(folder.path)
        self._latest: dict[bool, Mapping[str, float]] = {}
        """The last step's numbers, and under True the last evaluation's."""
        self._progress = {"step": 0, "saved_step": 0, "steps_undone": 0}
        self._stepped_at = time.monotonic()
        self._gauges: dict[str, Any] = {}
        self._next: asyncio.TimerHandle | None = None

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._latest["time/step" not in numbers] = numbers
        self._progress["step"], self._stepped_at = step, time.monotonic()
        self._publish()

    def rewind(self, step: int) -> None:
        self._progress["steps_undone"] += max(self._progress["step"] - step, 0)
        self._progress["step"] = step
        self._publish()

    def saved(self, step: int) -> None:
        self._progress["saved_step"] = step

    def _publish(self) -> None:
        from ray.util.metrics import Gauge

        own = self._progress | {"seconds_since_step": time.monotonic() - self._stepped_at}
        for key, value in (pair for each in (own, *self._latest.values()) for pair in each.items()):
            name, labels = series(key)
            tags = {k: _ascii(v) for k, v in {"run": self._run, **labels}.items()}
            if name not in self._gauges:
                self._gauges[name] = Gauge(name, "See Parley's manual: Monitoring", tuple(tags))
            self._gauges[name].set(value, tags)
        if self._next:
            self._next.cancel()
        self._next = asyncio.get_running_loop().call_later(_REFRESH, self._publish)


def series(key: str) -> tuple[str, dict[str, str]]:
    """A metric's name, before which Ray puts `ray_`, and its labels."""
    labels = {}
    for pattern, name in _LABELLED.items():
        if found := re.fullmatch(pattern, key, re.DOTALL):
            key, labels = found.expand(name), found.groupdict()
            break
    return "parley_" + re.sub(r"[^a-zA-Z0-9]", "_", key), labels


def _ascii(text: str) -> str:
    """Ray takes nothing else in a label."""
    return text.encode("ascii", "backslashreplace").decode()
