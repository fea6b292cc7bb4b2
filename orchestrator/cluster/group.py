"""N workers of one role. Subclasses decide what a failure costs."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from actors.config import WorkersConfig
from actors.errors import RunError
from orchestrator.cluster.connect import worker_environment
from orchestrator.cluster.device_lock import Turn
from orchestrator.cluster.placement import Placement
from orchestrator.cluster.tasks import together
from orchestrator.cluster.worker import Worker, WorkerLost
from orchestrator.telemetry.journal import Journal

_LOADING = 1800.0  # Seconds that loading may take, however short a call's deadline is.
_LIBRARIES = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_MEMORY_ADVICE = (
    ". To use less memory, try lora, gradient_checkpointing, zero_stage=3 with more workers, "
    "or offload; for a frozen model, quantize or more gpus"
)


@dataclass(frozen=True)
class Role:
    name: str
    path: str
    """The class, as "module:Class". Only workers import it."""
    config: WorkersConfig
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For its constructor, beside `config`."""


@dataclass(frozen=True)
class Site:
    """What the groups of a run have in common."""

    placement: Placement
    journal: Journal
    max_retries: int


class Group:
    def __init__(self, role: Role, size: int, site: Site, turn: Turn) -> None:
        self.name = role.name
        self.size = size
        self.workers: list[Worker] = []
        self.config = role.config
        self._role = role
        self._site = site
        self._turn = turn
        self._need = site.placement.pool(role.name).needs[role.name]

    @property
    def whole(self) -> bool:
        return len(self.workers) == self.size and all(worker.ready for worker in self.workers)

    @property
    def losses(self) -> list[WorkerLost]:
        return [worker.loss for worker in self.workers if worker.loss]

    async def start(self) -> None:
        """Bring the group to its size. Roles load side by side, unless they share a GPU."""
        if self._turn.evicts:
            async with self._turn.taken_by(self):
                await self._mend()
        else:
            await self._mend()

    @asynccontextmanager
    async def turn(self, activity: str) -> AsyncIterator[None]:
        async with self._turn.taken_by(self):
            timeline = self._site.journal.timeline
            for worker in self.workers:
                worker.busy = 0.0
            with timeline.span(self.name, activity):
                yield
            if activity != "sync":  # That is waiting for each other, and has a phase of its own.
                timeline.worked(self.name, max((w.busy for w in self.workers), default=0))

    def stop(self) -> None:
        while self.workers:
            self.workers.pop().kill()

    async def sleep(self) -> None:
        await self._shift("sleep")

    async def wake(self) -> None:
        await self._shift("wake")

    def give_up(self, loss: WorkerLost, attempts: int) -> RunError:
        advice = _MEMORY_ADVICE if loss.out_of_memory else ""
        return RunError(f"{loss} (attempts: {attempts}; see {self._site.journal.logs}){advice}")

    def learn_from(self, loss: WorkerLost) -> str:
        """Make the failure less likely to repeat. Returns the story, for the log."""
        budget = getattr(self.config, "micro_batch_tokens", 1)
        if not loss.out_of_memory or budget == 1:
            return str(loss)
        self.config.micro_batch_tokens = budget // 2  # type: ignore[attr-defined]
        return f"{loss}; micro_batch_tokens is now {budget // 2}"

    async def _shift(self, method: str) -> None:
        if self._need.gpus and self._need.computes:
            with suppress(WorkerLost):  # The group's next call finds it among the `losses`.
                await together(worker.call(method) for worker in self.workers if worker.ready)

    async def _mend(self) -> None:
        """Start a worker for each rank that lacks a ready one."""
        ranks = [r for r in range(self.size) if r >= len(self.workers) or not self.workers[r].ready]
        if not ranks:
            return
        fresh: list[Worker] = []
        try:
            for rank in ranks:
                seat = await self._site.placement.seat(self.name, rank)
                fresh.append(Worker(self.name, rank, seat, self.config.timeout))
                self.workers[rank : rank + 1] = fresh[-1:]
            await together(self._prepare(worker) for worker in fresh)
            await self._share_cores()
            extras = await self._introduce(fresh)
            notes = await together(map(self._load, fresh, extras))
        except BaseException:
            for worker in fresh:
                worker.kill()
            raise
        for worker in fresh:
            worker.ready = True
        self._site.journal.workers_changed(self.name, [worker.process for worker in self.workers])
        for note in notes[0]:
            self._site.journal.note(f"{self.name} {note}")

    async def _prepare(self, worker: Worker) -> None:
        environment = _LIBRARIES | worker_environment
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(worker.seat.gpus)
        log = self._site.journal.logs / f"{self.name}-{worker.rank}.log"
        on_cpu = self._need.computes and not self._need.gpus
        worker.process = await worker.ask("prepare", environment, log, on_cpu, timeout=_LOADING)

    async def _share_cores(self) -> None:
        """Without a reservation, a role's workers divide their node's cores among themselves."""
        live = [worker for worker in self.workers if hasattr(worker, "process")]
        neighbours = Counter(worker.process.node for worker in live)

        def threads(worker: Worker) -> int:
            if self._need.cpus or not self._need.computes:
                return math.ceil(self._need.cpus or 1)
            return max(worker.process.cores // neighbours[worker.process.node], 1)

        await together(worker.ask("fit_in", self.size, threads(worker)) for worker in live)

    async def _introduce(self, fresh: Sequence[Worker]) -> list[dict[str, Any]]:
        """Constructor arguments that differ from worker to worker."""
        return [{} for _ in fresh]

    async def _load(self, worker: Worker, extras: Mapping[str, Any]) -> list[str]:
        config = replace(self.config, workers=self.size)
        arguments = {"config": config, **self._role.arguments, **extras}
        patience = max(self.config.timeout, _LOADING)
        notes: list[str] = await worker.ask("start", self._role.path, arguments, timeout=patience)
        return notes
