"""N workers of one role. Subclasses decide what a failure costs."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from actors.config import WorkersConfig
from actors.errors import RunError
from actors.rendezvous import World
from actors.storage import Location
from actors.work import Work
from orchestrator.cluster import out_of_memory
from orchestrator.cluster.device_lock import DeviceLock
from orchestrator.cluster.standby import Standby
from orchestrator.cluster.tasks import together
from orchestrator.cluster.worker import Cluster, Process, Worker, WorkerLost
from orchestrator.plan.placement import colocation_of

R = TypeVar("R")
Build = Callable[[Any, World], R]
"""Makes a role in its worker, from the role's config as that now stands."""

_LOADING = 1800.0  # Seconds that loading may take, however short the role's `timeout` is.


class Events(Protocol):
    def note(self, text: str) -> None: ...

    def event(self, kind: str, role: str | None, message: str, began: float) -> None: ...

    def workers_changed(self, role: str, processes: Sequence[Process]) -> None: ...


class Timer(Protocol):
    def span(self, track: str, name: str) -> AbstractContextManager[None]: ...

    def worked(self, role: str, by_worker: Sequence[Work]) -> None: ...

    def watch(self, role: str, report_work: Callable[[], None]) -> None: ...


@dataclass(frozen=True)
class Site:
    """What the groups of a run have in common."""

    cluster: Cluster
    events: Events
    timer: Timer
    logs: Path
    mark: tuple[Location, str] | None
    """A file in the run folder, and its content."""
    max_retries: int
    warm_spares: bool = False


class WorkerGroup(Generic[R]):
    def __init__(
        self,
        name: str,
        config: WorkersConfig,
        build: Build[R],
        imports: Sequence[str],
        site: Site,
        device: DeviceLock,
        place: str | None = None,
    ) -> None:
        """A process imports the modules `imports` before it waits for its turn to load."""
        self.name = name
        self.place = place or name
        """What the cluster calls it. One that replaces another stands beside it for a while."""
        self.config = config
        self.size = config.workers
        self.workers: list[Worker[R]] = []
        self._build = build
        self._imports = imports
        self._standby = Standby(self._launch)
        self._site = site
        self._device = device
        self.offloads = device.offloads
        """It leaves its GPUs whenever another role takes a turn."""
        self._need = colocation_of(self.place, site.cluster.colocations).needs[self.place]
        self._working = False
        self._adjustment: Callable[[R], None] | None = None
        self._adjusted = False
        site.timer.watch(name, self._report_work)

    def adjust(self, adjustment: Callable[[R], None]) -> None:
        """Every worker does this before its next turn, and every new one once it has loaded."""
        self._adjustment, self._adjusted = adjustment, False

    def report_to(self, site: Site) -> None:
        self._site = site
        site.timer.watch(self.name, self._report_work)
        site.events.workers_changed(self.name, [worker.process for worker in self.workers])

    @property
    def whole(self) -> bool:
        return len(self.workers) == self.size and all(worker.ready for worker in self.workers)

    @property
    def losses(self) -> list[WorkerLost]:
        return [worker.loss for worker in self.workers if worker.loss]

    def prestart(self) -> None:
        """Begin to start the processes that `start` will need. That takes no turn."""
        self._standby.order(self._missing)

    async def start(self) -> None:
        """Bring the group to its size. Roles load side by side, unless they share a GPU."""
        if self.offloads:
            async with self._device.held_by(self):
                await self._start_missing()
        else:
            await self._start_missing()

    @asynccontextmanager
    async def turn(self, activity: str) -> AsyncIterator[None]:
        """Hold the group's devices."""
        async with self._device.held_by(self):
            if self._adjustment and not self._adjusted:
                ready = (worker for worker in self.workers if worker.ready)
                await together(_unless_lost(worker.call(self._adjustment)) for worker in ready)
                self._adjusted = True
            for worker in self.workers:
                worker.work, worker.phase = Work(), activity
            self._working = activity != "sync"  # That is waiting, and has a phase of its own.
            try:
                with self._site.timer.span(self.name, activity):
                    yield
                self._report_work()
            finally:
                self._working = False

    def _report_work(self) -> None:
        """As a turn ends, and as a step does: a role that runs ahead may never pause."""
        if self._working:
            self._site.timer.worked(self.name, [worker.work for worker in self.workers])
            for worker in self.workers:
                worker.work = Work()

    def stop(self) -> None:
        """For good: its spares end too."""
        self._standby.trim(0)
        self.kill_workers()

    def kill_workers(self) -> None:
        while self.workers:
            self.workers.pop().kill()

    async def sleep(self) -> None:
        await self._shift("sleep")

    async def wake(self) -> None:
        await self._shift("wake")

    def give_up(self, loss: WorkerLost, attempts: int) -> RunError:
        story = f"{loss} (attempts: {attempts}; see {self._site.logs})"
        if loss.out_of_memory:
            config = replace(self.config, workers=self.size)
            story += f". {out_of_memory.advice(self.name, config, loss.phase)}"
        return RunError(story)

    def learn_from(self, loss: WorkerLost) -> str:
        """Make the failure less likely to repeat. Returns the story, for the log."""
        sizes = out_of_memory.smaller(self.config, str(loss)) if loss.out_of_memory else {}
        self.config = replace(self.config, **sizes)
        return "; ".join([str(loss), *(f"{key} is now {size}" for key, size in sizes.items())])

    async def _shift(self, hook: str) -> None:
        if self._need.gpus and self._need.computes:
            with suppress(WorkerLost):  # The group's next call finds it among the `losses`.
                ready = [worker for worker in self.workers if worker.ready]
                for worker in ready:
                    worker.phase = hook
                await together(worker.ask(lambda host: host.hook(hook)) for worker in ready)

    @property
    def _missing(self) -> list[int]:
        """The ranks that lack a ready worker."""
        return [r for r in range(self.size) if r >= len(self.workers) or not self.workers[r].ready]

    async def _start_missing(self) -> None:
        self._standby.trim(self.size)
        if not (ranks := self._missing):
            return
        site, fresh = self._site, await self._standby.take(ranks)
        for rank, worker in zip(ranks, fresh, strict=True):
            self.workers[rank : rank + 1] = [worker]
        try:
            await self._share_cores()
            notes = await together(map(self._load, fresh, await self._worlds(fresh)))
            if site.warm_spares:
                self._imports = await fresh[0].ask(lambda host: host.modules())
                self._standby.order(ranks)
        except BaseException:
            for worker in fresh:
                worker.kill()
            raise
        for worker in fresh:
            worker.ready = True
        site.events.workers_changed(self.name, [worker.process for worker in self.workers])
        for note in notes[0]:
            site.events.note(f"{self.name} {note}")

    async def _launch(self, rank: int) -> Worker[R]:
        """A process in the rank's place that has done its imports, and holds no role yet."""
        site, imports = self._site, self._imports
        on_cpu = self._need.computes and not self._need.gpus
        worker: Worker[R] = await site.cluster.spawn(self.place, rank, self.config.timeout)
        try:
            await worker.prepare(site.logs / f"{self.name}-{rank}.log", on_cpu)
            await worker.ask(lambda host: host.preload(imports), at_least=_LOADING)
        except BaseException:
            worker.kill()
            raise
        return worker

    async def _share_cores(self) -> None:
        """Without a reservation, a role's workers divide their node's cores among themselves."""
        neighbours = Counter(worker.process.node for worker in self.workers)

        def threads(worker: Worker[R]) -> int:
            if self._need.cpus or not self._need.computes:
                return math.ceil(self._need.cpus or 1)
            return max(worker.process.cores // neighbours[worker.process.node], 1)

        await together(worker.use_threads(threads(worker)) for worker in self.workers)

    async def _worlds(self, fresh: Sequence[Worker[R]]) -> list[World]:
        """Each one's place in its process group."""
        return [World()] * len(fresh)

    async def _load(self, worker: Worker[R], world: World) -> list[str]:
        build = partial(self._build, replace(self.config, workers=self.size), world)
        notes = await worker.ask(lambda host: host.start(build), at_least=_LOADING)
        if self._adjustment:
            await worker.call(self._adjustment)
        return notes


async def _unless_lost(call: Awaitable[None]) -> None:
    with suppress(WorkerLost):  # The group's next call finds it among the `losses`.
        await call
