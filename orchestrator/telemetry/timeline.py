"""Where the time goes: sums for the metrics, and a trace that Perfetto opens."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from actors.work import Work

_END = b"\n]\n"


class Timeline:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._work: defaultdict[str, Work] = defaultdict(Work)
        self._busy: defaultdict[str, float] = defaultdict(float)
        """Seconds of a role's average worker."""
        self._watched: dict[str, Callable[[], None]] = {}
        self._drained = time.perf_counter()
        self._events: list[dict[str, Any]] = []
        self._tracks: dict[str, int] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """One of the consecutive parts of a step."""
        began = time.perf_counter()
        with self.span("step", name):
            yield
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

    def watch(self, role: str, report_work: Callable[[], None]) -> None:
        """`report_work` passes on what the role has done in a turn that has not ended."""
        self._watched[role] = report_work

    def forget(self, role: str) -> None:
        self._watched.pop(role, None)

    def worked(self, role: str, by_worker: Sequence[Work]) -> None:
        """One turn. It lasts as long as the slowest worker's part."""
        if by_worker:
            self._busy[role] += fmean(work.seconds for work in by_worker)
            self._work[role] += Work(
                max(work.seconds for work in by_worker),
                sum(work.tokens for work in by_worker),
                fmean(work.ideal_seconds for work in by_worker),
            )

    def drain(self) -> dict[str, float]:
        """The sums since the last call. The trace on disk is whole JSON again afterwards."""
        if self._events:
            self._write(",\n".join(map(json.dumps, self._events)).encode())
        metrics, since, self._drained = dict(self._seconds), self._drained, time.perf_counter()
        for role, report_work in self._watched.items():
            report_work()
            metrics[f"idle/{role}"] = max(1 - self._busy[role] / (self._drained - since), 0)
        for role, work in self._work.items():
            metrics[f"time/role/{role}"] = work.seconds
            if work.tokens:
                metrics[f"speed/{role}/tokens_per_second"] = work.tokens / work.seconds
                metrics[f"speed/{role}/mfu"] = work.ideal_seconds / work.seconds
        for sums in (self._seconds, self._work, self._busy, self._events):
            sums.clear()
        return metrics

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
