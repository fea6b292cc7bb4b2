"""A rewarder's client."""

import asyncio
import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from actors.errors import RunError
from actors.rendezvous import World
from actors.rewards import Rewarder, RewarderConfig, Score, rewarder_class
from actors.rewards.endpoint import EndpointConfig
from actors.rewards.kinds.rule import RuleConfig, RuleRewarder
from actors.rewards.streaming import StreamingRewarder
from actors.types.trajectory import Key, Trajectory
from orchestrator.clients.queue import Entry, RoleQueue, by_key
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.worker import Worker

SLOW_CALL = 15.0  # Seconds
_RETURNED = Score(error="not begun")


class RewarderClient(RoleQueue[Rewarder, Trajectory, Score]):
    """A worker that streams gets samples while it has room, and returns any that others can do."""

    def __init__(
        self,
        fleet: Fleet,
        name: str,
        config: RewarderConfig,
        in_process: bool,
        warn: Callable[[str], None],
    ) -> None:
        kind = rewarder_class(config.kind)
        inline = in_process and kind is RuleRewarder

        def build(config: RewarderConfig, _: World) -> Rewarder:
            if inline and isinstance(config, RuleConfig):
                return RuleRewarder(name, config, inline=True)
            return kind(name, config)

        group = fleet.add_replicas(f"rewards.{name}", config, build)
        super().__init__(group, "score", group.repair)
        self._streams = issubclass(kind, StreamingRewarder) and not inline
        self._whole_groups = isinstance(config, RuleConfig) and config.batched
        self._epoch = 0
        self._has_room = True
        """The replica that answered last."""
        self._silence = _Silence(group.name, warn) if isinstance(config, EndpointConfig) else None

    def clear(self) -> None:
        super().clear()
        self._epoch += 1
        if self._silence:
            self._silence.forget()

    async def _call(
        self, replica: Worker[Rewarder], items: Sequence[Trajectory]
    ) -> Mapping[Key, Score]:
        if self._streams:
            return await self._exchange(cast(Worker[StreamingRewarder], replica), items)
        transcripts = [each.transcript for each in items]
        scores = await replica.call(lambda rewarder: rewarder.score(transcripts))
        if len(scores) != len(items):
            raise RunError(f"{self._group.name} gave {len(scores)} scores for {len(items)} samples")
        return by_key(items, scores)

    async def _exchange(
        self, replica: Worker[StreamingRewarder], items: Sequence[Trajectory]
    ) -> Mapping[Key, Score]:
        samples, epoch = {each.key: each.transcript for each in items}, self._epoch
        others_idle = self._intact and len(self._feeding) < len(self._replicas())
        if self._silence:
            self._silence.sent(samples)
        # It only waits, which in `run.in_process` must not take up the thread of the other roles.
        scores, full, returned = await replica.call(
            lambda rewarder: rewarder.exchange(epoch, samples, others_idle), concurrent=True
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


class _Silence:
    """Warns when no score comes. A worker waits out an outage, so the user would see nothing."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._name, self._warn = name, warn
        self._usual = SLOW_CALL
        """Seconds after which silence suggests that the server is down."""
        self._sent: dict[Key, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def sent(self, keys: Iterable[Key]) -> None:
        loop, name = asyncio.get_running_loop(), self._name
        self._sent |= dict.fromkeys(keys, loop.time())
        self._timer = self._timer or loop.call_later(
            self._usual,
            self._warn,
            f"{name} has waited {self._usual:.0f} s for its server. If that is down, the logs say "
            f"so, and the run waits for up to {name}.wait_for_server.",
        )

    def answered(self, keys: Iterable[Key]) -> None:
        if sent := [self._sent.pop(key) for key in keys]:
            self._usual = max(SLOW_CALL, 3 * (asyncio.get_running_loop().time() - min(sent)))
            self._stop()

    def forget(self) -> None:
        self._sent.clear()
        self._stop()

    def _stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
