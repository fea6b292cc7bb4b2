"""The queue in front of a role whose replicas each work alone."""

import asyncio
import heapq
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from actors.types.trajectory import Key, Request, Trajectory
from orchestrator.cluster.group import WorkerGroup
from orchestrator.cluster.tasks import unattended
from orchestrator.cluster.worker import Worker, WorkerLost

R = TypeVar("R")
In = TypeVar("In", Request, Trajectory)
Out = TypeVar("Out")

_PASSES_A_CALL = 16  # Micro-batches. More would only delay results, and lose more to a failure.
_OVERSHOOT = 1.2  # A replica takes up to this much of its share to keep a group together.


class Source(Protocol):
    working: asyncio.Future[None] | None
    """Done when no more work will come from it for now."""


@dataclass(eq=False)
class _Submission:
    """What was submitted together."""

    keys: list[Key]
    answer: asyncio.Future[list[Any]]
    results: dict[Key, Any] = field(default_factory=dict)


@dataclass(order=True, frozen=True)
class _Entry:
    key: Key
    item: Any = field(compare=False)
    submission: _Submission = field(compare=False)
    cost: int = field(compare=False)
    """In tokens, or 1 for a request, whose length nobody knows yet."""
    rest: int = field(compare=False)
    """The cost from here to the end of its submission."""


class RoleQueue(ABC, Generic[R, In, Out]):
    """Gives each free replica its share of what is waiting, in the order of the keys.

    The role holds its devices until the queue is empty, so a shared one changes hands rarely.
    The work of a replica that is lost goes back into the queue.
    """

    def __init__(
        self,
        group: WorkerGroup[R],
        activity: str,
        prepare: Callable[[list[WorkerLost]], Awaitable[None]],
    ) -> None:
        """`prepare` makes replicas ready for work after some losses, outside the role's turn."""
        self._prepare = prepare
        self._group = group
        self._activity = activity
        self._waiting: list[_Entry] = []
        self._open: set[_Submission] = set()
        self._unfinished = 0
        """The cost of all that is waiting or under way."""
        self._losses: list[WorkerLost] = []
        """Since a result last came."""
        self._changed = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None
        self.working: asyncio.Future[None] | None = None
        """Done when the role's latest turn is."""
        self._feeding: set[asyncio.Task[Worker[R]]] = set()
        self._intact = True
        """No replica was lost in this turn."""
        self._source: Source | None = None

    def follow(self, source: Source) -> None:
        """Keep a shared GPU while `source` works, since its results are about to come here."""
        self._source = source if self._group.offloads else None

    def submit(self, items: Sequence[In]) -> asyncio.Future[list[Out]]:
        """Gives one result for each item. One replica gets them all, unless others would idle.

        No key may be in the queue already.
        """
        submission = _Submission([item.key for item in items], unattended(asyncio.Future()))
        if not items:
            submission.answer.set_result([])
            return submission.answer
        rest = 0
        for item in reversed(items):
            rest += (cost := max(item.tokens, 1) if isinstance(item, Trajectory) else 1)
            heapq.heappush(self._waiting, _Entry(item.key, item, submission, cost, rest))
        self._unfinished += rest
        self._open.add(submission)
        self._changed.set()
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return submission.answer

    def clear(self) -> None:
        """Abandon all work."""
        if self._serving:
            self._serving.cancel()
        self._serving = None
        for submission in self._forget():
            submission.answer.cancel()

    @abstractmethod
    async def _call(self, replica: Worker[R], items: Sequence[In]) -> Mapping[Key, Out]:
        """Hand over new items. The replica is called again for results that it still owes."""

    def _replicas(self) -> list[Worker[R]]:
        return [worker for worker in self._group.workers if worker.ready]

    async def _serve(self) -> None:
        try:
            while self._waiting:
                await self._prepare(self._losses)
                async with self._group.turn(self._activity):
                    await self._drain(self._replicas())
        except Exception as error:
            for submission in self._forget():
                if not submission.answer.done():
                    submission.answer.set_exception(error)

    async def _drain(self, replicas: list[Worker[R]]) -> None:
        """Until nothing is left, or until a replica is lost and the others have finished."""
        free, feeding, self._intact = deque(replicas), self._feeding, True
        ended = deque[asyncio.Task[Worker[R]]]()
        self.working = draining = asyncio.Future[None]()
        more = self._source and self._source.working
        if more:
            more.add_done_callback(lambda _: self._changed.set())

        def end(task: asyncio.Task[Worker[R]]) -> None:
            ended.append(task)
            self._changed.set()

        try:
            while True:
                while self._intact and free and self._waiting:
                    share = self._take(len(replicas), ())
                    task = asyncio.create_task(self._feed(free.popleft(), share, len(replicas)))
                    task.add_done_callback(end)
                    feeding.add(task)
                if not feeding and not (self._intact and more and not more.done()):
                    return
                self._changed.clear()
                await self._changed.wait()
                while ended:
                    feeding.remove(task := ended.popleft())
                    free.append(task.result())
        finally:
            draining.set_result(None)

    async def _feed(self, replica: Worker[R], new: list[_Entry], replicas: int) -> Worker[R]:
        """Call the replica until it owes no result."""
        owed = {entry.key: entry for entry in new}
        try:
            while owed:
                for key, result in (await self._call(replica, [e.item for e in new])).items():
                    self._deliver(owed.pop(key), result)
                new = self._take(replicas, owed.values()) if self._intact and owed else []
                owed |= {entry.key: entry for entry in new}
        except WorkerLost:
            self._intact = False
            for entry in owed.values():
                heapq.heappush(self._waiting, entry)
        return replica

    def _take(self, replicas: int, owed: Iterable[_Entry]) -> list[_Entry]:
        """The next entries, until a replica that still owes these has its share."""
        if not self._waiting:
            return []
        budget = _PASSES_A_CALL * getattr(self._group.config, "token_budget", math.inf)
        share = min(self._unfinished / replicas, budget)
        taken, cost = list[_Entry](), sum(entry.cost for entry in owed)
        while self._waiting:
            entry = self._waiting[0]
            continues = taken and entry.submission is taken[-1].submission
            if cost >= share and not (continues and cost + entry.rest <= _OVERSHOOT * share):
                break
            taken.append(heapq.heappop(self._waiting))
            cost += entry.cost
        return taken

    def _deliver(self, entry: _Entry, result: Out) -> None:
        submission = entry.submission
        submission.results[entry.key] = result
        self._unfinished -= entry.cost
        self._losses.clear()
        if len(submission.results) == len(submission.keys):
            self._open.discard(submission)
            if not submission.answer.done():
                submission.answer.set_result([submission.results[key] for key in submission.keys])

    def _forget(self) -> set[_Submission]:
        for task in self._feeding:
            unattended(task).cancel()
        submissions, self._open, self._feeding = self._open, set(), set()
        self._waiting, self._unfinished, self._losses = [], 0, []
        return submissions


def by_key(items: Sequence[Trajectory], results: Sequence[Out]) -> dict[Key, Out]:
    return {item.key: result for item, result in zip(items, results, strict=True)}
