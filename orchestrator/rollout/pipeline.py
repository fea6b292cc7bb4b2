"""The way of one group: through an engine, then through every scorer at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from actors.types.score import Score
from actors.types.trajectory import Request, Trajectory
from actors.types.transcript import Row
from orchestrator.clients.reference import ReferenceClient, SharedReferenceClient
from orchestrator.clients.rewarder import RewarderClient
from orchestrator.clients.rollout import RolloutClient
from orchestrator.cluster.tasks import unattended


@dataclass(frozen=True)
class PendingGroup:
    sampled: asyncio.Future[list[Trajectory]]
    scored: asyncio.Future[list[Trajectory]]


@dataclass(frozen=True)
class Pipeline:
    rollout: RolloutClient
    reference: ReferenceClient | SharedReferenceClient | None
    rewarders: Mapping[str, RewarderClient]
    applies: Callable[[str, Row], bool]
    """Whether the rewarder of that name scores the row."""

    def start(self, requests: Sequence[Request], score: bool = True) -> PendingGroup:
        sampled = self.rollout.submit(requests)
        return self._pending(sampled) if score else PendingGroup(sampled, sampled)

    def resume(self, group: list[Trajectory]) -> PendingGroup:
        """For a group that is sampled already."""
        sampled = asyncio.Future[list[Trajectory]]()
        sampled.set_result(group)
        return self._pending(sampled)

    def clear(self) -> None:
        """Abandon all work."""
        for queue in filter(None, (self.rollout, self.reference, *self.rewarders.values())):
            queue.clear()

    def _pending(self, sampled: asyncio.Future[list[Trajectory]]) -> PendingGroup:
        return PendingGroup(sampled, unattended(asyncio.create_task(self._score(sampled))))

    async def _score(self, sampled: Awaitable[list[Trajectory]]) -> list[Trajectory]:
        group = await sampled
        # All are queued before any is awaited.
        scoring = {
            name: rewarder.submit(group)
            for name, rewarder in self.rewarders.items()
            if self.applies(name, group[0].transcript.row)
        }
        if self.reference:
            logprobs = await self.reference.submit(group)
            group = list(map(Trajectory.with_reference, group, logprobs))
        found = {name: await scores for name, scores in scoring.items()}
        unscored = dict.fromkeys(self.rewarders, Score())
        return [
            replace(each, scores=unscored | {name: found[name][index] for name in found})
            for index, each in enumerate(group)
        ]


async def joined(groups: Iterable[asyncio.Future[list[Trajectory]]]) -> list[Trajectory]:
    """In order. The first failure is raised at once."""
    return list(chain(*await asyncio.gather(*groups)))
