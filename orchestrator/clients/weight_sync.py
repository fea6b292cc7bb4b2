"""The driver's part in bringing the policy's weights to the engines. They do not pass it."""

from collections.abc import Awaitable
from itertools import starmap
from typing import TYPE_CHECKING, Any

from actors.errors import RunError
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed
from orchestrator.clients.policy import PolicyClient
from orchestrator.cluster.replicas import ReplicaGroup
from orchestrator.cluster.tasks import together
from orchestrator.cluster.trainers import Rollback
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
        self.version = 0
        self._engines = engines
        self._policy = policy
        self._parts = parts
        self._max_retries = max_retries
        self._updates = 0
        """The policy's count of them when it held `version`."""
        self._holds: dict[EngineWorker, int] = {}
        """The version that each engine is known to hold."""
        self._wired: list[Worker[Any]] = []
        """The trainers and engines that the open channels join."""
        self._merging = False
        """An engine merges adapters into the base, and so needs that each time."""

    def forget(self) -> None:
        """After a rollback, a version's number no longer tells which weights it means."""
        self._holds, self._wired = {}, []

    def current(self) -> list[EngineWorker]:
        return [w for w in self._engines.workers if w.ready and self._holds.get(w) == self.version]

    async def send(self, version: int) -> None:
        """Name the policy's present weights `version`, and bring every engine to them."""
        self.version, self._updates = version, self._policy.updates
        await self.catch_up([])

    async def catch_up(self, losses: list[WorkerLost]) -> None:
        """Replace lost engines, and bring new ones to the version, if the policy still has it."""
        engines, failures = self._engines, list[list[Exception]]()
        cause = next(iter(engines.losses), "an engine is new")
        while len(self.current()) < engines.size:
            gone = self._policy.updates != self._updates
            if gone and not self.current():
                raise Rollback(WorkerLost("rollout", f"{cause}, and its weights are gone"))
            if not engines.whole:
                await engines.repair(losses)
            elif gone:
                return  # The others do the new engines' share until the next version.
            elif len(failures) > self._max_retries:
                reasons = "; ".join(dict.fromkeys(map(str, failures[0])))
                raise RunError(f"rollout: the weights did not reach the engines: {reasons}")
            else:
                async with self._policy.group.turn("sync"):
                    # While it waited, the policy may have trained, or an engine failed to offload.
                    if engines.whole and self._policy.updates == self._updates:
                        failures += filter(None, [await self._push()])

    async def _push(self) -> list[Exception]:
        """One attempt. Returns what went wrong, unless a trainer was lost."""
        version, trainers, holds = self.version, self._policy.group, self._holds
        engines = [w for w in self._engines.workers if holds.get(w) != version]
        everything = self._merging or any(engine not in holds for engine in engines)
        self._holds = dict.fromkeys(self.current(), version)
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
        if await worker.call(lambda engine: engine.receive(version), concurrent=True):
            self._merging = True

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
