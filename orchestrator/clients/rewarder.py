"""A rewarder's client."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from actors.config import ModelConfig
from actors.errors import RunError
from actors.rendezvous import World
from actors.rewards import Rewarder, RewarderConfig, Score, rewarder_class
from actors.rewards.endpoint import EndpointConfig
from actors.rewards.kinds.rule import RuleConfig, RuleRewarder
from actors.rewards.streaming import StreamingRewarder
from actors.types.sample import Sample, transcripts
from actors.types.trajectory import Key
from actors.types.transcript import Transcript
from orchestrator.clients.queue import Entry, RoleQueue, by_key
from orchestrator.clients.silence import Silence
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.worker import Worker
from orchestrator.config import bundles

_RETURNED = Score(error="not begun")


class RewarderClient(RoleQueue[Rewarder, Sample, Score]):
    """A worker that streams gets samples while it has room, and returns any that others can do."""

    def __init__(
        self,
        fleet: Fleet,
        name: str,
        config: RewarderConfig,
        in_process: bool,
        warn: Callable[[str], None],
        candidate: bool = False,
    ) -> None:
        """A `candidate` stands beside the run's rewarders until the fleet promotes it."""
        kind = rewarder_class(config.kind)
        inline = in_process and kind is RuleRewarder
        folder = fleet.run_dir
        files = bundles.bundles_of(config, folder)

        def build(config: RewarderConfig, _: World) -> Rewarder:
            bundles.unpack(files, folder)  # This node may have a run folder of its own.
            if inline and isinstance(config, RuleConfig):
                return RuleRewarder(name, config, inline=True)
            return kind(name, config)

        imports = ["actors.models.loading"] if isinstance(config, ModelConfig) else []
        add = fleet.add_candidate if candidate else fleet.add_replicas
        group = add(f"rewards.{name}", config, build, imports)
        super().__init__(group, "score", group.repair)
        self._streams = issubclass(kind, StreamingRewarder) and not inline
        self._whole_groups = isinstance(config, RuleConfig) and config.batched
        self._epoch = 0
        self._has_room = True
        """The replica that answered last."""
        self._silence = Silence(group.name, warn) if isinstance(config, EndpointConfig) else None

    def clear(self) -> None:
        super().clear()
        self._epoch += 1
        if self._silence:
            self._silence.forget()

    async def _call(
        self, replica: Worker[Rewarder], items: Sequence[Sample]
    ) -> Mapping[Key, Score]:
        if self._streams:
            return await self._exchange(cast(Worker[StreamingRewarder], replica), items)
        held = transcripts(items)
        scores = await replica.call(lambda rewarder: rewarder.score(held.get()))
        if len(scores) != len(items):
            raise RunError(f"{self._group.name} gave {len(scores)} scores for {len(items)} samples")
        return by_key(items, scores)

    async def _exchange(
        self, replica: Worker[StreamingRewarder], items: Sequence[Sample]
    ) -> Mapping[Key, Score]:
        keys, epoch = [each.key for each in items], self._epoch
        samples = transcripts(items).then(_by_key, keys)
        others_idle = self._intact and len(self._feeding) < len(self._replicas())
        if self._silence:
            self._silence.sent(keys)
        # It only waits, which in `run.in_process` must not take up the thread of the other roles.
        scores, full, returned = await replica.call(
            lambda rewarder: rewarder.exchange(epoch, samples.get(), others_idle), concurrent=True
        )
        if self._silence:
            self._silence.answered(scores)
        self._has_room = not full
        return {**scores, **dict.fromkeys(returned, _RETURNED)}

    def _take(self, replicas: int, owed: Iterable[Entry]) -> list[Entry]:
        owed = list(owed)
        if owed and not self._has_room:
            return []
        taken, waiting = super()._take(replicas, owed), self._waiting
        if taken and self._whole_groups:
            while waiting and waiting[0].submission is taken[-1].submission:
                taken.append(heapq.heappop(waiting))
        return taken

    def _deliver(self, entry: Entry, result: Score) -> None:
        if result is _RETURNED:
            self._requeue([entry])
        else:
            super()._deliver(entry, result)


def _by_key(batch: Sequence[Transcript], keys: Sequence[Key]) -> dict[Key, Transcript]:
    return dict(zip(keys, batch, strict=True))
