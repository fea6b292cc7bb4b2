"""The way of one group: through an engine, then through every scorer at once."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from actors.types.sample import Sample
from actors.types.score import Score
from actors.types.trajectory import Request
from orchestrator.algorithm.returns import tied
from orchestrator.algorithm.rewards import RewardMix, matches
from orchestrator.clients.queue import RoleQueue
from orchestrator.clients.reference import ReferenceClient, SharedReferenceClient
from orchestrator.clients.rewarder import RewarderClient
from orchestrator.clients.rollout import RolloutClient
from orchestrator.cluster.tasks import unattended
from orchestrator.rollout.episodes import Episodes


@dataclass
class PendingGroup:
    sampled: asyncio.Future[list[Sample]]
    scored: asyncio.Future[list[Sample]]
    tied: bool = False
    """It is known to have been filtered out."""


class Teacher(NamedTuple):
    client: ReferenceClient
    where: Mapping[str, Any]


@dataclass(frozen=True)
class Pipeline:
    rollout: RolloutClient
    reference: ReferenceClient | SharedReferenceClient | None
    rewarders: Mapping[str, RewarderClient]
    mix: RewardMix
    """Without statistics or length penalties."""
    episodes: Episodes | None = None
    teachers: Mapping[str, Teacher] = field(default_factory=dict)

    @property
    def scorers(self) -> list[RoleQueue[Any, Sample, Any]]:
        teachers = (teacher.client for teacher in self.teachers.values())
        return [*filter(None, [self.reference]), *teachers, *self.rewarders.values()]

    def start(
        self, requests: Sequence[Request], score: bool = True, drop_ties: bool = False
    ) -> PendingGroup:
        sampled = (self.episodes or self.rollout).submit(requests)
        return self._pending(sampled, drop_ties) if score else PendingGroup(sampled, sampled)

    def resume(self, group: list[Sample]) -> PendingGroup:
        """For a group that is sampled already."""
        sampled = asyncio.Future[list[Sample]]()
        sampled.set_result(group)
        return self._pending(sampled, drop_ties=False)

    def clear(self) -> None:
        """Abandon all work."""
        for queue in filter(None, (self.episodes, self.rollout, *self.scorers)):
            queue.clear()

    def _pending(self, sampled: asyncio.Future[list[Sample]], drop_ties: bool) -> PendingGroup:
        async def score() -> list[Sample]:
            group = await self._score(sampled, drop_ties)
            pending.tied = group[0].tied
            return group

        pending = PendingGroup(sampled, unattended(asyncio.create_task(score())))
        return pending

    async def _score(self, sampled: Awaitable[list[Sample]], drop_ties: bool) -> list[Sample]:
        unscored = dict.fromkeys(self.rewarders, Score())
        group = [each._replace(scores={**each.scores, **unscored}) for each in await sampled]
        wanted = [each for each in group if not each.dropped]
        # All are queued before any is awaited.
        scoring = {
            name: rewarder.submit(wanted)
            for name, rewarder in self.rewarders.items()
            if self.mix.applies(name, group[0].row)
        }
        if drop_ties and self._ties(scored := await self._with_scores(wanted, scoring)):
            return [each._replace(tied=True) for each in updated(group, scored)]
        teaching = {
            name: teacher.client.submit(wanted)
            for name, teacher in self.teachers.items()
            if matches(teacher.where, group[0].row)
        }
        if self.reference:
            logprobs = await self.reference.submit(wanted)
            wanted = list(map(Sample.with_reference, wanted, logprobs))
        for name, answer in teaching.items():
            pairs = zip(wanted, await answer, strict=True)
            wanted = [each.with_teacher(name, found) for each, found in pairs]
        return updated(group, await self._with_scores(wanted, scoring))

    async def _with_scores(
        self, group: list[Sample], scoring: Mapping[str, asyncio.Future[list[Score]]]
    ) -> list[Sample]:
        found = {name: await scores for name, scores in scoring.items()}
        return [
            each._replace(scores={**each.scores, **{name: found[name][index] for name in found}})
            for index, each in enumerate(group)
        ]

    def _ties(self, group: list[Sample]) -> bool:
        """A group without any score is no tie: its step has to see that scoring fails."""
        kept = [each for each in self.mix.reward(group)[0] if not each.dropped]
        return bool(kept) and tied(kept)


def updated(batch: Sequence[Sample], newer: Iterable[Sample]) -> list[Sample]:
    by_key = {each.key: each for each in newer}
    return [by_key.get(each.key, each) for each in batch]


async def joined(groups: Iterable[asyncio.Future[list[Sample]]]) -> list[Sample]:
    """In order. The first failure is raised at once."""
    return list(chain(*await asyncio.gather(*groups)))
