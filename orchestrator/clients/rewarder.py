"""A rewarder's client."""

from collections.abc import Sequence

from actors.errors import RunError
from actors.rendezvous import World
from actors.rewards import Rewarder, RewarderConfig, Score, rewarder_class
from actors.rewards.kinds.rule import RuleConfig, RuleRewarder
from actors.types.trajectory import Key, Trajectory
from orchestrator.clients.queue import RoleQueue, by_key
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.worker import Worker


class RewarderClient(RoleQueue[Rewarder, Trajectory, Score]):
    def __init__(self, fleet: Fleet, name: str, config: RewarderConfig, in_process: bool) -> None:
        kind = rewarder_class(config.kind)

        def build(config: RewarderConfig, _: World) -> Rewarder:
            if in_process and kind is RuleRewarder and isinstance(config, RuleConfig):
                return RuleRewarder(name, config, inline=True)
            return kind(name, config)

        group = fleet.add_replicas(f"rewards.{name}", config, build)
        super().__init__(group, "score", group.repair)

    async def _call(
        self, replica: Worker[Rewarder], items: Sequence[Trajectory]
    ) -> dict[Key, Score]:
        transcripts = [each.transcript for each in items]
        scores = await replica.call(lambda rewarder: rewarder.score(transcripts))
        if len(scores) != len(items):
            raise RunError(f"{self._group.name} gave {len(scores)} scores for {len(items)} samples")
        return by_key(items, scores)
