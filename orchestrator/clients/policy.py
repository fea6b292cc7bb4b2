"""The policy's client."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from actors.config import LossConfig, PolicyConfig, RolloutConfig
from actors.rendezvous import World
from actors.types.held import Held, hold
from actors.types.sample import Reading, Sample, readings
from actors.types.trajectory import Dropped, ReferenceLogprobs
from actors.types.transcript import Floats
from orchestrator.algorithm.minibatches import Minibatch
from orchestrator.algorithm.schedule import lr_scale
from orchestrator.clients.sample_trainer import SampleTrainerClient
from orchestrator.clients.trainer import Trained
from orchestrator.cluster.fleet import Fleet
from orchestrator.config.schema import RunConfig

if TYPE_CHECKING:
    from actors.roles.policy import Policy


class PolicyClient(SampleTrainerClient["Policy"]):
    def __init__(
        self,
        fleet: Fleet,
        config: PolicyConfig,
        rollout: RolloutConfig,
        loss: LossConfig,
        run: RunConfig,
    ) -> None:
        seed = run.seed

        def build(config: PolicyConfig, world: World) -> "Policy":
            from actors.roles.policy import Policy

            return Policy(config, rollout, loss, seed, world)

        super().__init__(fleet.add_trainer("policy", config, build, ["actors.roles.policy"]))
        self._config = config
        self._steps = run.steps
        self._precision: str | None = None

    def reconfigure(self, config: PolicyConfig, temperature: float, run: RunConfig) -> None:
        self._config, self._steps = config, run.steps
        self.group.adjust(lambda policy: policy.reconfigure(config.lr, temperature))

    async def is_fp32(self) -> bool:
        if self._precision is None:
            self._precision = (await self.group.each(lambda policy: policy.precision()))[0]
        return self._precision == "fp32"

    async def logprobs(self, batch: Sequence[Sample]) -> list[Held[Floats]]:
        async with self.group.turn("logprobs"):
            return await self._logprobs(batch)

    async def with_old_logprobs(self, batch: Sequence[Sample]) -> list[Sample]:
        return list(map(Sample.with_old_logprobs, batch, await self.logprobs(batch)))

    async def rounding_noise(self, batch: Sequence[Sample]) -> list[Floats]:
        async with self.group.turn("rounding_noise"):
            return await self._read(lambda policy, own: policy.rounding_noise(own), batch)

    async def reference_logprobs(
        self, batch: Sequence[Sample]
    ) -> list[Reading[ReferenceLogprobs] | Dropped]:
        """With the adapters off. The caller holds the turn."""
        return await self._read(lambda policy, own: readings(policy.reference_logprobs(own)), batch)

    async def train(
        self,
        batch: Sequence[Sample],
        minibatches: Sequence[Minibatch],
        step: int,
        kl_coef: float,
        exact: bool,
    ) -> Trained[Held[Floats]]:
        """In one turn. Its outputs are the log-probs before the first update."""
        scale = lr_scale(self._config, step, self._steps)
        async with self.group.turn("update"):
            # A single update's own forward pass gives the old log-probs.
            if len(minibatches) != 1 and batch[0].old_logprobs is None:
                batch = list(map(Sample.with_old_logprobs, batch, await self._logprobs(batch)))
            trained = await self._update(
                lambda policy, own: policy.update(own, scale, kl_coef, exact), batch, minibatches
            )
        old = [each.old_logprobs for each in batch if each.old_logprobs is not None]
        trained = Trained(trained.metrics, old or trained.outputs)
        return trained.named("policy/", lr=scale * self._config.lr)

    async def _logprobs(self, batch: Sequence[Sample]) -> list[Held[Floats]]:
        return await self._read(lambda policy, own: hold(policy.logprobs(own)), batch)
