"""The engines' client."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from actors.config import PolicyConfig, RolloutConfig
from actors.rendezvous import World
from actors.types.sample import Sample
from actors.types.trajectory import Key, Request, Sampling, Trajectory
from actors.types.transcript import Row
from orchestrator.clients.policy import PolicyClient
from orchestrator.clients.queue import Entry, RoleQueue
from orchestrator.clients.weight_sync import WeightSync
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.worker import Worker

if TYPE_CHECKING:
    from actors.roles.rollout import Rollout


class RolloutClient(RoleQueue["Rollout", Request, Sample]):
    """Samples with the weights that `update_weights` sent last."""

    def __init__(
        self,
        fleet: Fleet,
        config: RolloutConfig,
        policy: PolicyClient,
        model: PolicyConfig,
        max_prompt_tokens: int,
        interruptible: bool,
        longest: int | None,
    ) -> None:
        def build(config: RolloutConfig, _: World) -> "Rollout":
            from actors.roles.rollout import Rollout

            return Rollout(config, model, max_prompt_tokens, interruptible, longest)

        group = fleet.add_replicas("rollout", config, build, ["actors.roles.rollout"])
        self._weights = WeightSync(group, policy, config.tensor_parallel, fleet.max_retries)
        self._homes: dict[tuple[int, ...], Worker[Rollout] | None] = {}
        super().__init__(group, "generate", self._weights.catch_up)

    async def update_weights(self, version: int) -> None:
        """Send the policy's weights as they are now. Responses under way go on with them."""
        await self._weights.send(version)
        self._review_replicas()

    async def sample_turn(self, request: Request) -> Trajectory:
        """On the engine that sampled the episode's last turn, which has its prefix cached."""
        (turn,) = await self.submit([request], self._homes.setdefault(request.key[:3], None))
        return await turn.sampled.fetch()

    def end_episode(self, key: Key) -> None:
        self._homes.pop(key[:3], None)

    def reconfigure(self, config: RolloutConfig) -> None:
        sampling = Sampling(config.temperature, config.top_p, config.top_k)
        self._group.adjust(lambda engine: engine.set_sampling(sampling))

    def clear(self) -> None:
        super().clear()
        self._weights.forget()

    def _replicas(self) -> list[Worker["Rollout"]]:
        return self._weights.usable()

    async def _call(
        self, replica: Worker["Rollout"], items: Sequence[Request]
    ) -> dict[Key, Sample]:
        async with self._weights.steady(replica) as version:
            ended = await replica.call(lambda engine: _samples(engine.generate(items, version)))
        self._homes |= {each.key[:3]: replica for each in ended if each.key[:3] in self._homes}
        return {each.key: each for each in ended}

    def _deliver(self, entry: Entry, result: Sample) -> None:
        super()._deliver(entry, result._replace(row=entry.item.row))


def _samples(ended: Sequence[Trajectory]) -> list[Sample]:
    """Without their rows: the driver has those, once for a whole group."""
    blank = Row("")
    return [Sample.of(each)._replace(row=blank) for each in ended]
