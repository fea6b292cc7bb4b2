"""The rollout group, and keeping its engines' weights current."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from actors.config import RolloutConfig
from actors.errors import RunError
from actors.types.batches import Request, Sample
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed
from orchestrator.cluster.replicas import FrozenGroup, Task
from orchestrator.cluster.tasks import together
from orchestrator.cluster.trainers import Rollback, TrainerGroup
from orchestrator.cluster.worker import Worker, WorkerLost
from orchestrator.plan.shares import divide
from orchestrator.plan.wiring import Device, wire


class Engines:
    def __init__(
        self, group: FrozenGroup, policy: TrainerGroup, config: RolloutConfig, max_retries: int
    ) -> None:
        self._group = group
        self._policy = policy
        self._config = config
        self._max_retries = max_retries
        self._holds: dict[Worker, int] = {}
        """The version that each engine is known to hold."""
        self._wired: list[Worker] = []
        """The trainers and engines that the open channels join."""

    def forget(self) -> None:
        """After a rollback, a version's number no longer tells which weights it means."""
        self._holds, self._wired = {}, []

    async def generate(
        self,
        requests: Sequence[Request],
        version: int,
        deliver: Callable[[dict[int, list[Sample]]], None],
        policy_waits: bool = True,
        limit: int | None = None,
    ) -> None:
        """Deliver each request's samples once, by its index, as they finish.

        Unless the policy waits, it has moved on by the time that a new engine needs `version`.
        A `limit` ends responses before `rollout.max_new_tokens`.
        """
        delivered: set[int] = set()

        def task(share: Sequence[int]) -> Task:
            async def run(worker: Worker) -> None:
                own = [requests[index] for index in share]
                async for lot in worker.stream("generate", own, version, limit):
                    if new := {share[i]: s for i, s in lot.items() if share[i] not in delivered}:
                        delivered.update(new)
                        deliver(new)

            return run

        async def prepare() -> None:
            if self._behind(version) and not policy_waits:
                cause = next(iter(self._group.losses), "an engine is new")
                raise Rollback(WorkerLost("rollout", f"{cause}, and its weights are gone"))
            if self._group.whole:
                await self.sync(version)

        shares = divide([len(request.seeds) for request in requests], self._group.size)
        await self._group.perform("generate", [task(share) for share in shares if share], prepare)

    async def sync(self, version: int) -> None:
        """Bring every engine to `version`, which the policy must hold now."""
        losses: list[WorkerLost] = []
        failures: list[Exception] = []
        while behind := self._behind(version):
            if not self._group.whole:
                await self._group.repair(losses)
                continue
            if len(failures) > self._max_retries:
                raise RunError(f"rollout: the weights did not reach the engines: {failures[0]}")
            async with self._policy.turn("sync"):
                if self._group.whole:  # It may have failed to make room.
                    failures += (await self._push(behind, version))[:1]

    def _behind(self, version: int) -> list[Worker]:
        return [w for w in self._group.workers if not w.ready or self._holds.get(w) != version]

    async def _push(self, engines: list[Worker], version: int) -> list[Exception]:
        """One attempt. Returns what went wrong, unless a trainer was lost."""
        everything = any(engine not in self._holds for engine in engines)
        self._holds = {w: v for w, v in self._holds.items() if w.ready and w not in engines}
        members, wired, self._wired = self._policy.workers + engines, self._wired, []
        if members != wired and (failures := await self._connect(engines)):
            return failures
        sending = self._policy.ranks("sender.send", [(version, everything)] * self._policy.size)
        outcomes = await together(
            map(_outcome, [sending, *(engine.call("receive", version) for engine in engines)])
        )
        self._holds |= {w: version for w, bad in zip(engines, outcomes[1:], strict=True) if not bad}
        # An engine that refuses the weights knows why. The sender only sees it leave.
        failures = [outcome for outcome in (*outcomes[1:], outcomes[0]) if outcome]
        self._wired = [] if failures else members
        return failures

    async def _connect(self, engines: list[Worker]) -> list[Exception]:
        trainers = self._policy.workers
        parts = self._config.tensor_parallel
        receivers = [_device(engine, part) for engine in engines for part in range(parts)]
        lines = wire([_device(trainer, 0) for trainer in trainers], receivers)
        opened: list[list[ChannelInfo]] = await self._policy.ranks(
            "sender.open",
            [
                (trainer.process.host, len(line.broadcast), len(line.local))
                for trainer, line in zip(trainers, lines, strict=True)
            ],
        )
        channels: dict[int, tuple[ChannelInfo, int]] = {}
        for line, offered in zip(lines, opened, strict=True):
            channels |= {receiver: (offered[n], 1) for n, receiver in enumerate(line.local)}
            channels |= {
                receiver: (offered[-1], n + 1) for n, receiver in enumerate(line.broadcast)
            }
        outcomes = await together(
            _outcome(engine.call("connect", [channels[n * parts + part] for part in range(parts)]))
            for n, engine in enumerate(engines)
        )
        return [outcome for outcome in outcomes if outcome]


def _device(worker: Worker, part: int) -> Device | None:
    return (worker.process.node, worker.seat.gpus[part]) if worker.seat.gpus else None


async def _outcome(call: Awaitable[Any]) -> Exception | None:
    try:
        await call
    except (SyncFailed, WorkerLost) as failure:
        return failure
    return None
