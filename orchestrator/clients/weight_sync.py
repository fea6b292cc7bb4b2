"""The driver's part in bringing the policy's weights to the engines. They do not pass it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import starmap
from typing import TYPE_CHECKING, Any

from actors.errors import RunError
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed
from orchestrator.clients.policy import PolicyClient
from orchestrator.cluster.gate import Gate
from orchestrator.cluster.replicas import ReplicaGroup
from orchestrator.cluster.tasks import together
from orchestrator.cluster.worker import Worker, WorkerLost
from orchestrator.plan.wiring import Device, wire

if TYPE_CHECKING:
    from actors.roles.rollout import Rollout

EngineWorker = Worker["Rollout"]


class WeightSync:
    def __init__(
        self, engines: ReplicaGroup["Rollout"], policy: PolicyClient, parts: int, max_retries: int
    ) -> None:
        """Each engine spans `parts` devices."""
        self._version = 0
        self._engines = engines
        self._policy = policy
        self._parts = parts
        self._max_retries = max_retries
        self._updates = 0
        """The policy's count of them when it held that version."""
        self._holds: dict[EngineWorker, int] = {}
        """The version that each engine is known to hold."""
        self._resuming: set[EngineWorker] = set()
        """The engines whose responses under way are still wanted."""
        self._calls = Gate()
        self._wired: list[Worker[Any]] = []
        """The trainers and engines that the open channels join."""
        self._merging = False
        """An engine merges adapters into the base, and so needs that each time."""

    def forget(self) -> None:
        """After a rollback, a version's number no longer tells which weights it means."""
        self._holds, self._wired, self._resuming = {}, [], set()

    def usable(self) -> list[EngineWorker]:
        return [
            worker for worker in self._engines.workers if worker.ready and worker in self._holds
        ]

    @asynccontextmanager
    async def steady(self, engine: EngineWorker) -> AsyncIterator[int]:
        """Keep syncs away from the engine. Gives the version that it holds."""
        async with self._calls.passed(lambda: engine in self._holds or not engine.ready):
            if engine.loss:
                raise engine.loss
            yield self._holds[engine]

    async def send(self, version: int) -> None:
        """Name the policy's present weights `version`, and bring every living engine to them."""
        self._version, self._updates = version, self._policy.updates
        await self._bring(lambda engine: self._holds.get(engine) != version)

    async def catch_up(self, losses: list[WorkerLost]) -> None:
        """Replace lost engines, and give new ones the policy's weights."""

        def lags(engine: EngineWorker) -> bool:
            # While others still hold the version that was sent, they do a new engine's share.
            return engine not in self._holds and not (self._trained_since and self.usable())

        while True:
            await self._engines.repair(losses)
            await self._bring(lags)
            if self._engines.whole:
                return

    @property
    def _trained_since(self) -> bool:
        return self._policy.updates != self._updates

    async def _bring(self, lags: Callable[[EngineWorker], bool]) -> None:
        def lagging() -> list[EngineWorker]:
            return [engine for engine in self._engines.workers if engine.ready and lags(engine)]

        failures = list[list[Exception]]()
        while lagging():
            if len(failures) > self._max_retries:
                reasons = "; ".join(dict.fromkeys(map(str, failures[0])))
                raise RunError(f"rollout: the weights did not reach the engines: {reasons}")
            # In this order, because colocated engines call on until the policy gets its turn.
            async with self._policy.group.turn("sync"), self._calls.closed():
                if engines := lagging():
                    failures += filter(None, [await self._push(engines)])

    async def _push(self, engines: list[EngineWorker]) -> list[Exception]:
        """One attempt. Returns what went wrong, unless a trainer was lost."""
        version, trainers = self._version + self._trained_since, self._policy.group
        everything = self._merging or any(engine not in self._holds for engine in engines)
        self._holds = {w: held for w, held in self._holds.items() if w.ready and w not in engines}
        members: list[Worker[Any]] = [*trainers.workers, *engines]
        wired, self._wired = self._wired, []
        if members != wired and (failures := await self._connect(engines)):
            return failures
        if trainers.offloads:  # An engine on the same GPU is about to take its weights back.
            await trainers.each(lambda policy: policy.empty_cache())
        receiving = (self._receive(engine, version) for engine in engines)
        sending = trainers.each(lambda policy: policy.sender.send(version, everything))
        # Only an engine that refuses the weights knows why. The others just see it go.
        outcomes = await together(map(_failure, [*receiving, sending]))
        self._holds |= {w: version for w, bad in zip(engines, outcomes, strict=False) if not bad}
        failures = [outcome for outcome in outcomes if outcome]
        self._wired = [] if failures else members
        return failures

    async def _receive(self, worker: EngineWorker, version: int) -> None:
        resume = worker in self._resuming
        # Not a `call`, whose time would count as sampling.
        if await worker.ask(lambda host: host.role.receive(version, resume), concurrent=True):
            self._merging = True
        self._resuming.add(worker)

    async def _connect(self, engines: list[EngineWorker]) -> list[Exception]:
        trainers, parts = self._policy.group, self._parts
        trainers.require_whole()
        receivers = [_device(engine, part) for engine in engines for part in range(parts)]
        lines = wire([_device(trainer, 0) for trainer in trainers.workers], receivers)
        wanted = [
            (trainer.process.host, len(line.broadcast), len(line.local))
            for trainer, line in zip(trainers.workers, lines, strict=True)
        ]
        opened = await trainers.scatter(lambda policy, own: policy.sender.open(*own), wanted)
        channels: dict[int, tuple[ChannelInfo, int]] = {}
        for line, offered in zip(lines, opened, strict=True):
            channels |= {receiver: (offered[n], 1) for n, receiver in enumerate(line.local)}
            channels |= {receiver: (offered[-1], n) for n, receiver in enumerate(line.broadcast, 1)}

        async def join(index: int, worker: EngineWorker) -> Exception | None:
            own = [channels[index * parts + part] for part in range(parts)]
            return await _failure(worker.call(lambda engine: engine.connect(own)))

        return [failure for failure in await together(starmap(join, enumerate(engines))) if failure]


def _device(worker: Worker[Any], part: int) -> Device | None:
    return (worker.process.node, worker.gpus[part]) if worker.gpus else None


async def _failure(call: Awaitable[object]) -> Exception | None:
    try:
        await call
    except (SyncFailed, WorkerLost) as failure:
        return failure
    return None
