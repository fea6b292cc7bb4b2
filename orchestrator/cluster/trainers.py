"""A group that is one DeepSpeed world: its ranks call together, and fail together."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from actors.errors import InputError, RunError
from actors.rendezvous import World
from orchestrator.cluster.group import Group
from orchestrator.cluster.tasks import together
from orchestrator.cluster.worker import Worker, WorkerLost


class Rollback(RunError):
    """State was lost, so the run has to go back to its last checkpoint."""

    def __init__(self, loss: WorkerLost) -> None:
        super().__init__(str(loss))
        self.loss = loss


class TrainerGroup(Group):
    _loss: WorkerLost | None = None

    async def map(
        self, method: str, items: Sequence[Any], shares: Sequence[Sequence[int]]
    ) -> list[Any]:
        """One result for each item, in order. `shares` are the indices for each rank."""
        results: dict[int, Any] = {}
        for share, found in zip(shares, await self.scatter(method, items, shares), strict=True):
            results.update(zip(share, found, strict=True))
        return [results[index] for index in range(len(items))]

    async def scatter(
        self, method: str, items: Sequence[Any], shares: Sequence[Sequence[int]], *args: Any
    ) -> list[Any]:
        """Each rank's result for its share. A rank with an empty share takes part all the same."""
        async with self.turn(method):
            return await self.ranks(method, [([items[i] for i in s], *args) for s in shares])

    async def each(self, method: str, *args: Any) -> list[Any]:
        async with self.turn(method):
            return await self.ranks(method, [args] * self.size)

    async def ranks(
        self, method: str, arguments: Sequence[Sequence[Any]], timeout: float | None = None
    ) -> list[Any]:
        """Call the first ranks, one for each entry, without taking a turn."""
        try:
            if not self.whole:
                raise next(iter(self.losses), WorkerLost(self.name, f"{self.name} lost a worker"))
            return await together(
                worker.call(method, *args, timeout=timeout)
                for worker, args in zip(self.workers, arguments, strict=False)
            )
        except WorkerLost as loss:
            loss = self._loss = self._loss or loss  # The others only follow from the first.
            self.stop()
            raise Rollback(loss) from None

    async def save(self, folder: Path) -> dict[str, Any]:
        """Returns once the state is copied. The ranks go on writing it."""
        counters: dict[str, Any] = (await self.each("save", folder))[0]
        return counters

    async def saved(self) -> dict[str, str] | None:
        """The checksums of the files of the last `save`, once all are written."""
        files = await self.ranks("saved", [()] * self.size)
        return None if None in files else {k: v for each in files for k, v in each.items()}

    async def _mend(self) -> None:
        if not self.whole:
            self.stop()
        await super()._mend()
        self._loss = None

    async def _introduce(self, fresh: Sequence[Worker]) -> list[dict[str, Any]]:
        mark, token = self._site.journal.folder.mark
        for worker in fresh:
            if not await worker.ask("sees", mark, token):
                raise InputError(
                    f"run.dir: {self.name} worker {worker.rank}, on {worker.process.host}, does "
                    f"not see {mark.parent}. Choose a folder on storage that all nodes share."
                )
        address = await fresh[0].ask("serve_store", self.config.timeout, timeout=600)
        return [{"world": World(worker.rank, self.size, address)} for worker in fresh]
