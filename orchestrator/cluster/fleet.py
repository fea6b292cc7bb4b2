"""All the groups of a run."""

import asyncio
import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

from actors.config import MAX_WORKERS, RolloutConfig, WorkersConfig
from actors.errors import InputError, RunError
from orchestrator.cluster.device_lock import DeviceLock
from orchestrator.cluster.group import Build, Site, WorkerGroup
from orchestrator.cluster.keepers import Keepers
from orchestrator.cluster.replicas import ReplicaGroup
from orchestrator.cluster.tasks import together
from orchestrator.cluster.trainers import TrainerGroup
from orchestrator.cluster.worker import WorkerLost
from orchestrator.plan.placement import colocation_of

R = TypeVar("R")
_CLOSING = 10.0  # Seconds


class Fleet:
    def __init__(self, site: Site, sizes: Mapping[str, int]) -> None:
        """`sizes` overrule the configs' `workers`."""
        self.cluster = site.cluster
        self.max_retries = site.max_retries
        self.trainers: dict[str, TrainerGroup[Any]] = {}
        self.replicas: dict[str, ReplicaGroup[Any]] = {}
        self.keepers = Keepers(site.cluster)
        self.candidates: dict[str, ReplicaGroup[Any]] = {}
        """Groups that are yet to join the run, or to replace the one of their name."""
        self.run_dir = site.logs.parent
        self._serials = itertools.count(2)
        self._site = site
        self._initial_sizes = sizes
        self._devices: dict[str, DeviceLock] = {}

    def add_trainer(
        self, name: str, config: WorkersConfig, build: Build[R], imports: Sequence[str] = ()
    ) -> TrainerGroup[R]:
        config = replace(config, workers=self._initial_sizes[name])
        group = TrainerGroup(name, config, build, imports, self._site, self._device(name))
        self.trainers[name] = group
        return group

    def add_replicas(
        self, name: str, config: WorkersConfig, build: Build[R], imports: Sequence[str] = ()
    ) -> ReplicaGroup[R]:
        config = replace(config, workers=self._initial_sizes[name])
        group = ReplicaGroup(name, config, build, imports, self._site, self._device(name))
        self.replicas[name] = group
        return group

    def add_candidate(
        self, name: str, config: WorkersConfig, build: Build[R], imports: Sequence[str] = ()
    ) -> ReplicaGroup[R]:
        self.cluster.admit(place := f"{name}#{next(self._serials)}", config)
        site = replace(self._site, events=_Unheard(), timer=_Unheard())
        group = ReplicaGroup(name, config, build, imports, site, self._device(place), place)
        self.candidates[name] = group
        return group

    def promote(self, roles: Collection[str]) -> list[ReplicaGroup[Any]]:
        """The candidates join. Returns the groups that they replace, and those not in `roles`."""
        leaving = [name for name in self.replicas if name in self.candidates or name not in roles]
        for name in leaving:
            self._site.events.workers_changed(name, [])
        retired = [self.replicas.pop(name) for name in leaving]
        while self.candidates:
            name, group = self.candidates.popitem()
            self.replicas[name] = group
            group.report_to(self._site)
        return retired

    async def retire(self, groups: Collection[ReplicaGroup[Any]] = ()) -> None:
        """End these groups and any candidates, and give back their room."""
        groups, self.candidates = [*groups, *self.candidates.values()], {}
        try:
            await _close(groups)
        finally:
            for group in groups:
                group.stop()
            self.trim()

    async def reserve(self, sizes: Mapping[str, int]) -> None:
        await self.cluster.reserve(self._by_place(sizes))

    def trim(self) -> None:
        self.cluster.trim(self._by_place(self.sizes))

    def _by_place(self, sizes: Mapping[str, int]) -> dict[str, int]:
        candidates = {group.place: group.size for group in self.candidates.values()}
        return {self.groups[name].place: size for name, size in sizes.items()} | candidates

    def _device(self, role: str) -> DeviceLock:
        colocation = colocation_of(role, self.cluster.colocations)
        need = colocation.needs[role]
        if not need.computes:
            return DeviceLock()
        if need.gpus or need.cpus:
            return self._devices.setdefault(colocation.name, DeviceLock(colocation.shares_gpus))
        return self._devices.setdefault("unreserved cores", DeviceLock())

    @property
    def groups(self) -> Mapping[str, WorkerGroup[Any]]:
        return {**self.replicas, **self.trainers}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: group.size for name, group in self.groups.items()}

    def sizes_with(self, wanted: Mapping[str, Any]) -> dict[str, int]:
        for name, size in wanted.items():
            if name not in self.groups:
                raise InputError(f"this run has no role {name!r}. It has {', '.join(self.groups)}")
            if type(size) is not int or not 1 <= size <= MAX_WORKERS:
                raise InputError(f"{name}: needs from 1 to {MAX_WORKERS} workers, not {size!r}")
            for problem in replace(self.groups[name].config, workers=size).problems():
                raise InputError(f"{name}.{problem}")
        return self.sizes | dict(wanted)

    async def start(self) -> None:
        """All processes start side by side. Only loading a model may have to wait."""
        await self.reserve(self.sizes)
        for group in self.groups.values():
            group.prestart()
        last = list(filter(self._needs_quiet, self.groups.values()))
        try:
            await together(group.start() for group in self.groups.values() if group not in last)
            await together(group.start() for group in last)
        except WorkerLost as loss:
            raise RunError(f"while loading, {self.groups[loss.role].give_up(loss, 1)}") from None

    def _needs_quiet(self, group: WorkerGroup[Any]) -> bool:
        """vLLM sizes its cache by how a GPU's free memory changes, whoever changes it."""
        gpus = colocation_of(group.name, self.cluster.colocations).needs[group.name].gpus
        return isinstance(group.config, RolloutConfig) and gpus > 0 and (gpus < 1 or group.offloads)

    async def close(self) -> None:
        """Let roles release what they hold. The run is saved, so a failure costs nothing."""
        await _close([*self.replicas.values(), *self.candidates.values()])

    def stop(self) -> None:
        for group in (*self.groups.values(), *self.candidates.values()):
            group.stop()
        self.keepers.stop()
        self.cluster.trim({})


async def _close(groups: Collection[ReplicaGroup[Any]]) -> None:
    workers = (worker for group in groups for worker in group.workers if worker.ready)
    closing = (worker.ask(lambda host: host.hook("close")) for worker in workers)
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), _CLOSING)


class _Unheard:
    """A candidate's events and times, which are no part of the run."""

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    note = event = workers_changed = worked = watch = _ignore

    def span(self, track: str, name: str) -> AbstractContextManager[None]:
        return nullcontext()
