"""A group whose workers hold no state of the run, so that a lost one is simply replaced."""

import asyncio
import time
from contextlib import nullcontext
from functools import cached_property
from typing import TypeVar

from actors.config import WorkersConfig
from actors.rendezvous import World
from orchestrator.cluster.group import WorkerGroup
from orchestrator.cluster.tasks import together
from orchestrator.cluster.worker import WorkerLost

R = TypeVar("R")


class ReplicaGroup(WorkerGroup[R]):
    @cached_property
    def _changing(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def repair(self, earlier: list[WorkerLost]) -> None:
        """`earlier` holds one loss for each failed attempt at the same work, and grows.

        Unless the group shares its GPUs, the other workers may go on meanwhile.
        """
        if not self.whole:
            async with self.turn("repair") if self.offloads else nullcontext(), self._changing:
                await self._repair(earlier)

    async def resize(self, size: int) -> None:
        # Whatever the workers were doing is done by then.
        async with self.turn("resize"), self._changing:
            self.size = size
            await self._repair([])

    async def reload(self, config: WorkersConfig) -> None:
        """Build the role anew in the same processes. They must be idle."""
        self.config = config
        await together(worker.ask(lambda host: host.hook("close")) for worker in self.workers)
        await together(self._load(worker, World()) for worker in self.workers)

    async def _repair(self, earlier: list[WorkerLost]) -> None:
        began, story, lost, size = time.monotonic(), None, self.losses, self.size
        attempts = list(earlier)  # The peers' results clear `earlier` while this goes on.
        while True:
            if lost:
                earlier.append(lost[0])
                attempts.append(lost[0])
                if len(attempts) > self._site.max_retries:
                    raise self.give_up(attempts[0], len(attempts))
                story = self.learn_from(lost[0])
            while len(self.workers) > size:
                self.workers.pop().kill()
            try:
                await self._start_missing()
                await self._share_cores()
                await together(w.ask(lambda host: host.resized(size)) for w in self.workers)
                break
            except WorkerLost as loss:
                lost = [loss]
        self._site.events.workers_changed(self.name, [worker.process for worker in self.workers])
        if story:
            self._site.events.event("recovery", self.name, f"{story}; replaced", began)
