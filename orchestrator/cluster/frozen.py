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
                    await self._ensure()
                batch = waiting[: self.size]
                outcomes = await together(map(_attempt, batch, self.workers))
                failed = [task for task, loss in zip(batch, outcomes, strict=True) if loss]
                waiting = failed + waiting[len(batch) :]
                if failed:
                    await self._replace([loss for loss in outcomes if loss], losses)

    async def replace(self, lost: Sequence[WorkerLost], earlier: list[WorkerLost]) -> None:
        async with self.turn("replace"):
            await self._replace(lost, earlier)

    async def resize(self, size: int) -> None:
        async with self.turn("resize"):  # Whatever the workers were doing is done by then.
            self.size = size
            await self._ensure()

    async def _ensure(self) -> None:
        try:
            await self._fit()
        except WorkerLost as loss:
            await self._replace([loss], [])

    async def _fit(self) -> None:
        while len(self.workers) > self.size:
            self.workers.pop().kill()
        await self._mend()
        await self._share_cores()
        self._site.journal.workers_changed(self.name, [worker.process for worker in self.workers])

    async def _replace(self, lost: Sequence[WorkerLost], earlier: list[WorkerLost]) -> None:
        """`earlier` holds one loss for each failed attempt at the same work, and grows."""
        began = time.monotonic()
        while True:
            earlier.append(lost[0])
            if len(earlier) > self._site.max_retries:
                raise self.give_up(earlier[0], len(earlier))
            story = self.learn_from(lost[0])
            try:
                await self._fit()
                break
            except WorkerLost as loss:
                lost = [loss]
        self._site.journal.event("recovery", self.name, f"{story}; replaced", began)


async def _attempt(task: Task, worker: Worker) -> WorkerLost | None:
    try:
        await task(worker)
    except WorkerLost as loss:
        return loss
    return None
