"""Keeps a rule's process running, and finds the call that is to blame when it stops."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from actors.errors import RunError
from actors.rewards.rules.calls import Result
from actors.rewards.rules.child import Overran
from actors.rewards.rules.process import RuleProcess, Stopped, overran
from actors.rewards.rules.signatures import Rule
from actors.types.transcript import Transcript

COHORTS = 8
"""The calls that were under way when a process stopped run again in this many, one at a time."""
IDLE_STOPS = 3
"""A process that stops so often before it begins a call never will."""


class Blamed(NamedTuple):
    """The call passed its deadline, or stopped a process that it had to itself."""

    reason: str


class Supervisor:
    def __init__(self, role: str, rule: Rule, report_progress: Callable[[], None]) -> None:
        self._role, self._rule, self._report_progress = role, rule, report_progress
        self._process = RuleProcess(role, rule)
        self._retired: set[RuleProcess] = set()
        """They get no new calls, and are stopped when they have ended those that they have."""
        self._loading: asyncio.Future[RuleProcess] | None = None
        self._restarts = 0
        self._spent = False
        """`_process` has to be replaced."""
        self._door = asyncio.Lock()
        self._cohort: Hashable = None
        self._inside = 0
        self._empty = asyncio.Event()
        self.is_async = self._process.is_async

    async def call(self, transcripts: Sequence[Transcript]) -> Result | Blamed:
        cohort: Hashable = None
        idle_stops = 0
        while True:
            async with self._among(cohort) as process:
                result = await process.call(transcripts)
            if isinstance(result, Stopped) or (isinstance(result, Overran) and not result.clean):
                self._retire(process)
            if process in self._retired and not process.busy:
                self._retired.remove(process)
                process.stop()
            if isinstance(result, Overran):
                return Blamed(overran(self._rule.deadline))
            if not isinstance(result, Stopped):
                return result
            if result.place is None:
                idle_stops += not result.suspects
                if idle_stops == IDLE_STOPS:
                    raise RunError(f"{self._role}: between calls, {result.reason}")
            elif result.suspects == 1:
                return Blamed(result.reason)
            else:
                cohort = (process, result.place * COHORTS // result.suspects)

    def take_restarts(self) -> int:
        """How many processes were lost since this was last asked."""
        restarts, self._restarts = self._restarts, 0
        return restarts

    async def stop(self) -> None:
        for process in (self._process, *self._retired):
            process.stop()
        if self._loading:
            await asyncio.wait([self._loading])
            if not self._loading.exception():
                self._loading.result().stop()

    def _retire(self, process: RuleProcess) -> None:
        if process is self._process and not self._spent:
            self._spent = True
            self._restarts += 1
            if process.alive:
                self._retired.add(process)

    @asynccontextmanager
    async def _among(self, cohort: Hashable) -> AsyncIterator[RuleProcess]:
        """Calls enter in the order in which they come, and only beside those of their cohort."""
        async with self._door:
            while self._inside and cohort != self._cohort:
                self._empty.clear()
                await self._empty.wait()
            while self._spent or not self._process.alive:
                await self._replace()
            self._cohort = cohort
            self._inside += 1
        try:
            yield self._process
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()

    async def _replace(self) -> None:
        self._retire(self._process)
        self._report_progress()
        loop = asyncio.get_running_loop()
        self._loading = self._loading or loop.run_in_executor(
            None, RuleProcess, self._role, self._rule
        )
        await asyncio.wait([self._loading])  # If this call is cancelled, the next takes it up.
        loading, self._loading = self._loading, None
        self._process, self._spent = loading.result(), False
        self._report_progress()
