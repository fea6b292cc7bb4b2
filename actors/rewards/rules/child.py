"""The process in which a rule runs. It calls the rule on the main thread, where signals work.

The parent sends the rule, and is told whether it is async, or why it does not load. Then the
parent sends `(number, transcripts)` for each call, and gets a `Report` as that starts and ends.
"""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from actors.rewards.rules.calls import Caller, Result, describe
from actors.rewards.rules.signatures import BoundRule
from actors.types.transcript import Transcript

TICK_SECONDS = 0.25


class Overran(NamedTuple):
    """An async call was cancelled at its deadline."""

    clean: bool
    """Nothing that it may have started is still running."""


Report = tuple[int, Result | Overran | None] | None
"""A call's number, with None as it starts. A bare None shows that the event loop still turns."""


def main(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The thread that started us may block some.
    parent: Connection[Any, Any] = Connection(descriptor)
    try:
        rule = BoundRule(parent.recv())
    except Exception as error:
        parent.send(describe(error))
        return
    parent.send(rule.is_async)
    with asyncio.Runner() as runner, contextlib.suppress(EOFError):
        caller = Caller(rule, runner)
        if rule.is_async:
            runner.run(_Overlapping(caller, parent.send).serve(parent))
        while True:
            number, transcripts = parent.recv()
            parent.send((number, None))
            parent.send((number, caller.call(transcripts)))


class _Overlapping:
    """Starts each call of an async rule as it comes, and cancels one that passes its deadline."""

    def __init__(self, caller: Caller, report: Callable[[Report], None]) -> None:
        self._caller, self._report = caller, report
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._used: dict[int, float] = {}
        """Seconds of its deadline, for each call that is in time."""

    async def serve(self, parent: "Connection[Any, Any]") -> None:
        loop, rule = asyncio.get_running_loop(), self._caller.rule.rule
        # With asyncio's few threads, calls of `to_thread` would spend their deadlines in line.
        loop.set_default_executor(ThreadPoolExecutor(rule.concurrency))
        loop.add_reader(parent.fileno(), lambda: self._start(*parent.recv()))
        tick, overdue = min(TICK_SECONDS, rule.deadline / 4), list[int]()
        while True:
            began, running = time.monotonic(), list(self._used)
            await asyncio.sleep(tick)
            # Any of them may have held up the loop, so each is charged only its part of that.
            held = time.monotonic() - began - tick
            for number in overdue:  # They have had a tick in which to tidy up.
                self._report((number, Overran(self._tasks.pop(number).done() and _is_alone())))
            for number in self._used.keys() & running:
                self._used[number] += tick + held / len(running)
            overdue = [number for number, used in self._used.items() if used >= rule.deadline]
            for number in overdue:
                del self._used[number]
                self._tasks[number].cancel()
            if self._tasks:
                self._report(None)

    def _start(self, number: int, transcripts: list[Transcript]) -> None:
        self._tasks[number] = asyncio.create_task(self._call(number, transcripts))

    async def _call(self, number: int, transcripts: list[Transcript]) -> None:
        self._used[number] = 0.0
        self._report((number, None))
        result = await self._caller.call_async(transcripts)
        if self._used.pop(number, None) is not None:
            del self._tasks[number]
            self._report((number, result))


def _is_alone() -> bool:
    """Cancelling a task ends neither a thread nor a process that it was waiting for."""
    import psutil

    return threading.active_count() == 1 and not psutil.Process().children()
