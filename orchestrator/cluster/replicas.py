"""A group whose workers hold no state of the run: a lost one is replaced, and its work redone."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from orchestrator.cluster.group import Group
from orchestrator.cluster.tasks import together
from orchestrator.cluster.worker import Worker, WorkerLost

Task = Callable[[Worker], Awaitable[None]]


class FrozenGroup(Group):
    async def map(
        self, method: str, items: Sequence[Any], shares: Sequence[Sequence[int]]
    ) -> list[Any]:
        """One result for each item, in order. `shares` are the indices that go together."""
        results: dict[int, Any] = {}

        def task(share: Sequence[int]) -> Task:
            async def run(worker: Worker) -> None:
                found = await worker.call(method, [items[index] for index in share])
                results.update(zip(share, found, strict=True))

            return run

        await self.perform(method, [task(share) for share in shares if share])
        return [results[index] for index in range(len(items))]

    async def perform(
        self,
        activity: str,
        tasks: Sequence[Task],
        prepare: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Run each task on some worker. `prepare` runs before each attempt, outside the turn."""
        waiting, losses = list(tasks), list[WorkerLost]()
        while waiting:
            if prepare:
                await prepare()
            async with self.turn(activity):
                if not self.whole:
                    await self._repair(losses)
                    continue  # The new workers have to be prepared.
                batch = waiting[: self.size]
                done = await together(map(_attempt, batch, self.workers))
                failed = [task for task, ok in zip(batch, done, strict=True) if not ok]
                waiting = failed + waiting[len(batch) :]

    async def repair(self, earlier: list[WorkerLost]) -> None:
        async with self.turn("repair"):
            await self._repair(earlier)

    async def resize(self, size: int) -> None:
        async with self.turn("resize"):  # Whatever the workers were doing is done by then.
            self.size = size
            await self._repair([])

    async def _repair(self, earlier: list[WorkerLost]) -> None:
        """`earlier` holds one loss for each failed attempt at the same work, and grows."""
        began, story, lost = time.monotonic(), None, self.losses
        while True:
            if lost:
                earlier.append(lost[0])
                if len(earlier) > self._site.max_retries:
                    raise self.give_up(earlier[0], len(earlier))
                story = self.learn_from(lost[0])
            while len(self.workers) > self.size:
                self.workers.pop().kill()
            try:
                await self._mend()
                await self._share_cores()
                break
            except WorkerLost as loss:
                lost = [loss]
        self._site.journal.workers_changed(self.name, [worker.process for worker in self.workers])
        if story:
            self._site.journal.event("recovery", self.name, f"{story}; replaced", began)


async def _attempt(task: Task, worker: Worker) -> bool:
    try:
        await task(worker)
    except WorkerLost:
        return False
    return True
