"""Where the time goes: sums for the metrics, and a trace that Perfetto opens."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_END = b"\n]\n"


class Timeline:
    def __init__(self, path: Path) -> None:
        self.current_phase: str | None = None
        self._path = path
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._events: list[dict[str, Any]] = []
        self._tracks: dict[str, int] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """One of the consecutive parts of a step."""
        began = time.perf_counter()
        self.current_phase = name
        try:
            with self.span("step", name):
                yield
        finally:
            self.current_phase = None
        self._seconds[f"time/phase/{name}"] += time.perf_counter() - began

    @contextmanager
    def span(self, track: str, name: str) -> Iterator[None]:
        if track not in self._tracks:
            self._tracks[track] = len(self._tracks) + 1
            self._add(track, ph="M", name="thread_name", args={"name": track})
        began = time.time_ns() // 1000
        try:
            yield
        finally:
            self._add(track, ph="X", name=name, ts=began, dur=time.time_ns() // 1000 - began)

    def worked(self, role: str, seconds: float) -> None:
        self._seconds[f"time/role/{role}"] += seconds

    def drain(self) -> dict[str, float]:
        """The sums since the last call. The trace on disk is whole JSON again afterwards."""
        if self._events:
            self._write(",\n".join(map(json.dumps, self._events)).encode())
        seconds = dict(self._seconds)
        self._seconds.clear()
        self._events.clear()
        return seconds

    def _add(self, track: str, **event: Any) -> None:
        self._events.append({"pid": 1, "tid": self._tracks[track], **event})

    def _write(self, events: bytes) -> None:
        self._path.touch()
        with self._path.open("r+b") as file:
            end = file.seek(max(self._path.stat().st_size - len(_END), 0))
            whole = file.read() == _END
            file.seek(end if whole else 0)
            file.write((b",\n" if whole else b"[\n") + events + _END)
            file.truncate()
