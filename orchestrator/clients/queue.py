"""The queue in front of a role whose replicas each work alone."""

import asyncio
import heapq
import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from actors.types.sample import Sample
from actors.types.trajectory import Key, Request
from orchestrator.cluster.group import WorkerGroup
from orchestrator.cluster.tasks import unattended
from orchestrator.cluster.worker import Worker, WorkerLost

R = TypeVar("R")
In = TypeVar("In", Request, Sample)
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


class Entry(NamedTuple):
    key: Key
    """No two have the same, so it alone decides their order."""
    item: Any
    submission: _Submission
    cost: int
    """In tokens, or 1 for a request, whose length nobody knows yet."""
    rest: int
    """The cost from here to the end of its submission."""


class RoleQueue(ABC, Generic[R, In, Out]):
    """Gives each free replica its share of what is waiting, in the order of the keys.

    The role holds its devices until the queue is empty, so a shared one changes hands rarely.
    The work of a replica that is lost goes back into the queue, and the others go on with it.
    """

    def __init__(
        self,
        group: WorkerGroup[R],
        activity: str,
        prepare: Callable[[list[WorkerLost]], Coroutine[Any, Any, None]],
    ) -> None:
        """`prepare` makes replicas ready for work after some losses. It may need a turn."""
        self._prepare = prepare
        self._group = group
        self._activity = activity
        self._waiting: list[Entry] = []
        self._reserved: defaultdict[Worker[R], list[Entry]] = defaultdict(list)
        """Waiting for one replica in particular."""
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
        self._at_work: set[Worker[R]] = set()
        """The replicas of this turn."""
        self._intact = True
        """The turn need not end for a repair."""
        self._needs_repair = self._needs_review = False
        self._repairing: asyncio.Future[None] | None = None
        """It may outlast a turn. A later one then raises its failure."""
        self._source: Source | None = None

    def follow(self, source: Source) -> None:
        """Keep a shared GPU while `source` works, since its results are about to come here."""
        self._source = source if self._group.offloads else None

    def submit(
        self, items: Sequence[In], replica: Worker[R] | None = None
    ) -> asyncio.Future[list[Out]]:
        """Gives one result for each item. One replica gets them all, unless others would idle.

        No key may be in the queue already. They wait for `replica` in particular, if that lives.
        """
        submission = _Submission([item.key for item in items], unattended(asyncio.Future()))
        if not items:
            submission.answer.set_result([])
            return submission.answer
        rest, waiting = 0, self._reserved[replica] if replica else self._waiting
        for item in reversed(items):
            rest += (cost := max(item.tokens, 1) if isinstance(item, Sample) else 1)
            heapq.heappush(waiting, Entry(item.key, item, submission, cost, rest))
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

    def _review_replicas(self) -> None:
        """Others may have become ready in the middle of a turn."""
        self._needs_review = True
        self._changed.set()

    async def _serve(self) -> None:
        try:
            while self._open:
                if self._replicas() and not self._group.offloads:
                    self._needs_repair = not self._group.whole
                else:  # Nothing can be done meanwhile.
                    await (self._repairing or self._prepare(self._losses))
                    self._repairing, self._needs_repair = None, False
                async with self._group.turn(self._activity):
                    await self._drain()
        except Exception as error:
            for submission in self._forget():
                if not submission.answer.done():
                    submission.answer.set_exception(error)

    async def _drain(self) -> None:
        """Until nothing is left, or no replica can take it."""
        free, ended = dict[Worker[R], None](), deque[asyncio.Task[Worker[R]]]()
        self._at_work, self._intact, self._needs_review = set(), True, True
        self.working = working = asyncio.Future[None]()
        if more := self._source and self._source.working:
            more.add_done_callback(lambda _: self._changed.set())

        def feed(replica: Worker[R]) -> None:
            del free[replica]
            task = asyncio.create_task(self._feed(replica, self._next_for(replica, ())))
            task.add_done_callback(ended.append)
            task.add_done_callback(lambda _: self._changed.set())
            self._feeding.add(task)

        try:
            while True:
                self._repair_meanwhile()
                free |= dict.fromkeys(self._newcomers())
                for replica in list(self._reserved):
                    if replica not in self._at_work:
                        self._requeue(self._reserved.pop(replica))
                    elif self._intact and replica in free:
                        feed(replica)
                while self._intact and free and self._waiting:
                    feed(next(iter(free)))
                if not self._feeding and not (self._intact and free and more and not more.done()):
                    return
                self._changed.clear()
                await self._changed.wait()
                while ended:
                    self._feeding.remove(task := ended.popleft())
                    if (replica := task.result()) in self._at_work:
                        free[replica] = None
        finally:
            working.set_result(None)

    def _newcomers(self) -> list[Worker[R]]:
        due, self._needs_review = self._needs_review, False
        new = [each for each in self._replicas() if each not in self._at_work] if due else []
        self._at_work.update(new)
        return new

    def _repair_meanwhile(self) -> None:
        if self._repairing and self._repairing.done():
            self._repairing.result()
            self._repairing, self._needs_review = None, True
        if self._needs_repair and self._intact and not self._repairing:
            self._needs_repair = False
            self._repairing = unattended(asyncio.create_task(self._prepare(self._losses)))
            self._repairing.add_done_callback(lambda _: self._changed.set())

    async def _feed(self, replica: Worker[R], new: list[Entry]) -> Worker[R]:
        """Call the replica until it owes no result."""
        owed = {entry.key: entry for entry in new}
        try:
            while owed:
                for key, result in (await self._call(replica, [e.item for e in new])).items():
                    self._deliver(owed.pop(key), result)
                new = self._next_for(replica, owed.values()) if self._intact and owed else []
                owed |= {entry.key: entry for entry in new}
        except WorkerLost:
            # On a shared GPU, loading takes a turn of its own.
            self._intact, self._needs_repair = not self._group.offloads, True
            self._at_work.remove(replica)
            self._requeue(owed.values())
        return replica

    def _requeue(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            heapq.heappush(self._waiting, entry)
        self._changed.set()

    def _next_for(self, replica: Worker[R], owed: Iterable[Entry]) -> list[Entry]:
        own = self._reserved.pop(replica, [])
        return own + self._take(len(self._at_work), chain(owed, own))

    def _take(self, replicas: int, owed: Iterable[Entry]) -> list[Entry]:
        """The next entries, until a replica that still owes these has its share."""
        if not self._waiting:
            return []
        budget = _PASSES_A_CALL * getattr(self._group.config, "token_budget", math.inf)
        share = min(self._unfinished / replicas, budget)
        taken, cost = list[Entry](), sum(entry.cost for entry in owed)
        while self._waiting:
            entry = self._waiting[0]
            continues = taken and entry.submission is taken[-1].submission
            if cost >= share and not (continues and cost + entry.rest <= _OVERSHOOT * share):
                break
            taken.append(heapq.heappop(self._waiting))
            cost += entry.cost
        return taken

    def _deliver(self, entry: Entry, result: Out) -> None:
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
        if self._repairing:
            self._repairing.cancel()
        self._repairing = None
        self._reserved.clear()
        submissions, self._open, self._feeding = self._open, set(), set()
        self._waiting, self._unfinished, self._losses = [], 0, []
        return submissions


def by_key(items: Sequence[Sample], results: Sequence[Out]) -> dict[Key, Out]:
    return {item.key: result for item, result in zip(items, results, strict=True)}
