"""Processes that start in the background, so that one is there when its rank needs it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from actors.errors import RunError
from orchestrator.cluster.tasks import succeeded, together, unattended
from orchestrator.cluster.worker import Worker

R = TypeVar("R")


class Standby(Generic[R]):
    """At most one for each rank, in that rank's own place: its node, and its GPUs.

    A process has to know its GPUs before it imports CUDA's libraries, so ranks cannot share one.
    """

    def __init__(self, launch: Callable[[int], Coroutine[Any, Any, Worker[R]]]) -> None:
        self._launch = launch
        self._processes: dict[int, asyncio.Future[Worker[R]]] = {}

    def order(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if rank not in self._processes:
                self._processes[rank] = unattended(asyncio.create_task(self._launch(rank)))

    async def take(self, ranks: Sequence[int]) -> list[Worker[R]]:
        """For all of these ranks or, after a failure, for none."""
        await together(map(self._wait_for, ranks))
        return [self._processes.pop(rank).result() for rank in ranks]

    def trim(self, size: int) -> None:
        """End those of the ranks from `size` on."""
        for rank in [rank for rank in self._processes if rank >= size]:
            process = self._processes.pop(rank)
            process.cancel()
            if succeeded(process):
                process.result().kill()

    async def _wait_for(self, rank: int) -> None:
        if rank in self._processes:
            with suppress(RunError):  # It may have died while it waited, or its node may have.
                worker = await asyncio.shield(self._processes[rank])
                return await worker.ask(lambda _: None)
            del self._processes[rank]
        self.order([rank])
        await asyncio.shield(self._processes[rank])
        return None
