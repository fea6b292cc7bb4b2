"""A group that is one DeepSpeed world: its ranks call together, and fail together."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from actors import storage
from actors.errors import InputError, RunError
from actors.rendezvous import World
from orchestrator.cluster.group import WorkerGroup
from orchestrator.cluster.tasks import together
from orchestrator.cluster.worker import Worker, WorkerLost

R = TypeVar("R")
A = TypeVar("A")
T = TypeVar("T")


class Rollback(RunError):
    """State was lost, so the run has to go back to the last step that it has kept."""

    def __init__(self, loss: WorkerLost) -> None:
        super().__init__(str(loss))
        self.loss = loss


class TrainerGroup(WorkerGroup[R]):
    """Its calls take no turn. The caller holds one for as many of them as it can."""

    _loss: WorkerLost | None = None

    async def each(self, method: Callable[[R], T]) -> list[T]:
        """Every rank's result."""
        return await self.scatter(lambda role, _: method(role), range(self.size))

    async def scatter(
        self, method: Callable[[R, A], T], arguments: Sequence[A], at_least: float = 0
    ) -> list[T]:
        """Call the first ranks, each with its own argument."""

        async def call(worker: Worker[R], argument: A) -> T:
            return await worker.call(lambda role: method(role, argument), at_least)

        self.require_whole()
        try:
            return await together(map(call, self.workers, arguments))
        except WorkerLost as loss:
            raise self._fail(loss) from None

    def require_whole(self) -> None:
        if not self.whole:
            raise self._fail(
                next(iter(self.losses), WorkerLost(self.name, f"{self.name} lost a worker"))
            )

    def _fail(self, loss: WorkerLost) -> Rollback:
        self._loss = self._loss or loss  # The others only follow from the first.
        self.kill_workers()
        return Rollback(self._loss)

    async def _start_missing(self) -> None:
        if not self.whole:
            self.kill_workers()
        await super()._start_missing()
        self._loss = None

    async def _worlds(self, fresh: Sequence[Worker[R]]) -> list[World]:
        if mark := self._site.mark:
            await together(self._require_store(worker, *mark) for worker in fresh)
        if self.size == 1:
            return [World()]
        first, timeout = fresh[0].process.host, self.config.timeout
        address = await fresh[0].ask(lambda host: host.serve_store(first, timeout), at_least=600)
        return [World(worker.rank, self.size, address) for worker in fresh]

    async def _require_store(self, worker: Worker[R], mark: storage.Location, token: str) -> None:
        if await worker.ask(lambda _: storage.holds(mark, token), at_least=600):
            return
        unseen = f"{self.name} worker {worker.rank}, on {worker.process.host}, does not see"
        raise InputError(
            f"checkpoint.uri: {unseen} this run in {mark.parent}. Give every node the same "
            "endpoint, and every run its own URI."
            if isinstance(mark, storage.Uri)
            else f"run.dir: {unseen} {mark.parent}. Choose a folder on storage that all nodes "
            "share, or give a bucket as checkpoint.uri."
        )
