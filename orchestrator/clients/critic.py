"""The critic's client."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from actors.config import CriticConfig, LossConfig
from actors.rendezvous import World
from actors.types.trajectory import Dropped, Trajectory, Values
from orchestrator.algorithm.minibatches import Minibatch, as_means
from orchestrator.algorithm.schedule import lr_scale
from orchestrator.clients.trainer import Trained, TrajectoryTrainerClient
from orchestrator.cluster.fleet import Fleet
from orchestrator.config.schema import RunConfig

if TYPE_CHECKING:
    from actors.roles.critic import Critic


class CriticClient(TrajectoryTrainerClient["Critic"]):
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

    async def values(self, batch: Sequence[Trajectory]) -> list[Values | Dropped]:
        async with self.group.turn("values"):
            return await self._read(lambda critic, own: critic.values(own), batch)

    async def train(
        self, batch: Sequence[Trajectory], minibatches: Sequence[Minibatch], step: int
    ) -> Trained:
        """In one turn."""
        scale = lr_scale(self._config, step, self._steps)
        async with self.group.turn("update"):
            trained = await self._train(
                lambda critic, own: critic.update(own, scale), batch, minibatches
            )
        trained = Trained(as_means(trained.metrics, batch, minibatches), trained.outputs)
        return trained.named("critic/", lr=scale * self._config.lr)
