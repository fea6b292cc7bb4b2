"""A rewarder's client."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from actors.errors import RunError
from actors.rendezvous import World
from actors.rewards import Rewarder, RewarderConfig, Score, rewarder_class
from actors.rewards.endpoint import EndpointConfig
from actors.rewards.kinds.rule import RuleConfig, RuleRewarder
from actors.types.trajectory import Key, Trajectory
from orchestrator.clients.queue import RoleQueue, by_key
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.worker import Worker

SLOW_CALL = 15.0  # Seconds


class RewarderClient(RoleQueue[Rewarder, Trajectory, Score]):
    def __init__(
        self,
        fleet: Fleet,
        name: str,
        config: RewarderConfig,
        in_process: bool,
        warn: Callable[[str], None],
    ) -> None:
        kind = rewarder_class(config.kind)

        def build(config: RewarderConfig, _: World) -> Rewarder:
            if in_process and kind is RuleRewarder and isinstance(config, RuleConfig):
                return RuleRewarder(name, config, inline=True)
            return kind(name, config)

        group = fleet.add_replicas(f"rewards.{name}", config, build)
        super().__init__(group, "score", group.repair)
        self._warn = warn
        self._usual = SLOW_CALL if isinstance(config, EndpointConfig) else None
        """Seconds after which a call suggests that the server is down."""

    async def _call(
        self, replica: Worker[Rewarder], items: Sequence[Trajectory]
    ) -> dict[Key, Score]:
        transcripts = [each.transcript for each in items]
        with self._watching():
            scores = await replica.call(lambda rewarder: rewarder.score(transcripts))
        if len(scores) != len(items):
            raise RunError(f"{self._group.name} gave {len(scores)} scores for {len(items)} samples")
        return by_key(items, scores)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """A worker waits out an outage within its call, so the user would see only silence."""
        if self._usual is None:
            yield
            return
        loop, name = asyncio.get_running_loop(), self._group.name
        began = loop.time()
        timer = loop.call_later(
            self._usual,
            self._warn,
            f"{name} has waited {self._usual:.0f} s for its server. If that is down, the logs say "
            f"so, and the run waits for up to {name}.wait_for_server.",
        )
        try:
            yield
        finally:
            timer.cancel()
        self._usual = max(SLOW_CALL, 3 * (loop.time() - began))
