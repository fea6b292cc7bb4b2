"""The client of the one model of SFT or reward training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from actors.rendezvous import World
from actors.types.batches import Demonstration, Pair, weighted
from actors.types.transcript import Floats
from orchestrator.clients.trainer import Trained, TrainerClient
from orchestrator.cluster.fleet import Fleet
from orchestrator.config.schema import RmConfig, SftConfig
from orchestrator.plan.shares import divide

if TYPE_CHECKING:
    from actors.roles.supervised import SupervisedTrainer

E = TypeVar("E")
P = TypeVar("P")


class SupervisedClient(TrainerClient["SupervisedTrainer[E, P]", E], Generic[E, P]):
    async def predict(self, examples: Sequence[E]) -> list[P]:
        async with self.group.turn("predict"):
            return await self._map(lambda model, own: model.predict(own), examples, list)

    async def train(self, examples: Sequence[E], weight: float, lr_scale: float) -> Trained[Floats]:
        """One update, in which each loss term has this weight."""
        minibatch = dict.fromkeys(range(len(examples)), weight)
        async with self.group.turn("update"):
            return await self._train(
                lambda model, own: model.update(own, lr_scale), examples, [minibatch], weighted
            )

    def _shares(self, examples: Sequence[E]) -> list[list[int]]:
        return divide([len(repr(example)) for example in examples], self.group.size)


def sft_client(fleet: Fleet, config: SftConfig) -> SupervisedClient[Demonstration, Floats]:
    def build(config: SftConfig, world: World) -> "SupervisedTrainer[Demonstration, Floats]":
        from actors.roles.supervised import SftTrainer

        return SftTrainer(config, config.add_tokens, config.run.seed, world)

    return SupervisedClient(fleet.add_trainer("model", config, build))


def reward_model_client(
    fleet: Fleet, config: RmConfig
) -> SupervisedClient[Pair, tuple[float, float]]:
    def build(config: RmConfig, world: World) -> "SupervisedTrainer[Pair, tuple[float, float]]":
        from actors.roles.supervised import RewardModelTrainer

        return RewardModelTrainer(config, config.run.seed, world)

    return SupervisedClient(fleet.add_trainer("model", config, build))
