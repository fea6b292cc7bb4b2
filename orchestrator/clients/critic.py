"""The critic's client."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from actors.config import CriticConfig, LossConfig
from actors.rendezvous import World
from actors.types.held import Held
from actors.types.sample import Reading, Sample, readings
from actors.types.trajectory import Dropped, Values
from actors.types.transcript import Floats
from orchestrator.algorithm.minibatches import Minibatch
from orchestrator.algorithm.schedule import lr_scale
from orchestrator.clients.sample_trainer import SampleTrainerClient
from orchestrator.clients.trainer import Trained
from orchestrator.cluster.fleet import Fleet
from orchestrator.config.schema import RunConfig

if TYPE_CHECKING:
    from actors.roles.critic import Critic


class CriticClient(SampleTrainerClient["Critic"]):
    def __init__(
        self,
        fleet: Fleet,
        config: CriticConfig,
        loss: LossConfig,
        max_new_tokens: int,
        run: RunConfig,
    ) -> None:
        seed = run.seed

        def build(config: CriticConfig, world: World) -> "Critic":
            from actors.roles.critic import Critic

            return Critic(config, loss, max_new_tokens, seed, world)

        super().__init__(fleet.add_trainer("critic", config, build, ["actors.roles.critic"]))
        self._config = config
        self._steps = run.steps

    def reconfigure(self, config: CriticConfig, run: RunConfig) -> None:
        self._config, self._steps = config, run.steps
        self.group.adjust(lambda critic: critic.reconfigure(config))

    async def values(self, batch: Sequence[Sample]) -> list[Reading[Values] | Dropped]:
        async with self.group.turn("values"):
            return await self._read(lambda critic, own: readings(critic.values(own)), batch)

    async def train(
        self, batch: Sequence[Sample], minibatches: Sequence[Minibatch], step: int
    ) -> Trained[Held[Floats]]:
        """In one turn."""
        scale = lr_scale(self._config, step, self._steps)
        async with self.group.turn("update"):
            trained = await self._update(
                lambda critic, own: critic.update(own, scale), batch, minibatches
            )
        return trained.named("critic/", lr=scale * self._config.lr)
