"""What the clients of the policy and the critic have in common. They send references only."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from actors.types.batches import Update, Weighted, weighted
from actors.types.held import Held, hold
from actors.types.sample import Sample, transcripts
from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats, Transcript
from orchestrator.algorithm.minibatches import Minibatch, as_means
from orchestrator.clients.trainer import Trained, TrainerClient
from orchestrator.plan.shares import divide

if TYPE_CHECKING:
    from actors.training.trainer import Trainer

R = TypeVar("R", bound="Trainer")
T = TypeVar("T")


class SampleTrainerClient(TrainerClient[R, Sample]):
    def _shares(self, examples: Sequence[Sample]) -> list[list[int]]:
        prompts = [each.row.name for each in examples]
        return divide([each.tokens for each in examples], self.group.size, prompts=prompts)

    async def _read(
        self, method: Callable[[R, list[Transcript]], list[T]], batch: Sequence[Sample]
    ) -> list[T]:
        return await self._map(lambda role, own: method(role, role.read(own)), batch, transcripts)

    async def _update(
        self,
        method: Callable[[R, list[Weighted[Trajectory]]], Update[Floats]],
        batch: Sequence[Sample],
        minibatches: Sequence[Minibatch],
    ) -> Trained[Held[Floats]]:
        def send(share: list[Sample], weights: list[float]) -> Held[list[Weighted[Trajectory]]]:
            return Held.all(each.trajectory for each in share).then(weighted, weights)

        def update(role: R, own: Held[list[Weighted[Trajectory]]]) -> Update[Held[Floats]]:
            done = method(role, role.read(own))
            return Update(done.sums, done.grad_norm, hold(done.outputs))

        trained = await self._train(update, batch, minibatches, send)
        return Trained(as_means(trained.metrics, batch, minibatches), trained.outputs)
