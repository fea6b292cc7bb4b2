"""The policy: it trains on the ids that it sampled, and streams its weights to the engines."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from actors.bridge import Floats, PolicyCodec, ReferenceCodec, Transcript, Vocabulary
from actors.config import LossConfig, PolicyConfig, RolloutConfig
from actors.models.loading import load_language_model
from actors.models.placement import resolve_dtype
from actors.models.ragged import by_episode
from actors.models.rounding import rounded_otherwise
from actors.rendezvous import World
from actors.roles.own_loss import OwnLoss
from actors.roles.reference import reference_logprobs
from actors.training.engine import weights_dtype
from actors.training.loss_input import PolicyLoss
from actors.training.objective import objective
from actors.training.policy_losses import BUILT_IN
from actors.training.trainer import Trainer
from actors.types.batches import Update, Weighted
from actors.types.trajectory import Dropped, ReferenceLogprobs, Trajectory
from actors.weight_sync.sender import WeightSender


class Policy(Trainer):
    def __init__(
        self,
        config: PolicyConfig,
        rollout: RolloutConfig,
        loss: LossConfig,
        seed: int,
        world: World,
    ) -> None:
        vocabulary = Vocabulary.load("policy", config)
        self.codec = PolicyCodec(vocabulary, config, rollout)
        self._reference_codec = ReferenceCodec(vocabulary, config, vocabulary.fingerprint)
        self._loss_config = loss
        self._loss = loss_function(loss)
        model = load_language_model(
            "policy",
            config,
            vocab_size=vocabulary.size,
            temperature=rollout.temperature,
            seed=seed,
            dtype=weights_dtype(config),
            deferred=True,
        )
        super().__init__("policy", model, config, world)
        self.sender = WeightSender(
            model, self.engine.gathered, resolve_dtype(config.dtype), rollout
        )

    def reconfigure(self, lr: float, temperature: float) -> None:
        self.set_rates(lr)
        self.model.token_head.set_temperature(temperature)

    def logprobs(self, transcripts: Sequence[Transcript]) -> list[Floats]:
        return by_episode(self.infer, [self.codec.sequences(each) for each in transcripts])

    def rounding_noise(self, transcripts: Sequence[Transcript]) -> list[Floats]:
        """How far each action's log-prob moves when the same weights are rounded otherwise."""
        plain = self.logprobs(transcripts)
        with rounded_otherwise(self.model, resolve_dtype(self.config.dtype)):
            moved = self.logprobs(transcripts)
        return [abs(first - second) for first, second in zip(plain, moved, strict=True)]

    def reference_logprobs(
        self, transcripts: Sequence[Transcript]
    ) -> list[ReferenceLogprobs | Dropped]:
        """Play the reference too: without its adapters, this model is the initial policy."""
        with self.model.adapters_off():
            return reference_logprobs(self._reference_codec, self.infer, transcripts, "fail")

    def update(
        self, batch: Sequence[Weighted[Trajectory]], lr_scale: float, kl_coef: float, exact: bool
    ) -> Update[Floats]:
        """Unless the sampler was `exact`ly this policy, importance weights correct for it."""

        def loss(indices: list[int], output: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
            own = [batch[index] for index in indices]
            return objective(self._loss, self._loss_config, own, output, kl_coef, exact)

        sequences = [self.codec.sequences(item.example.transcript) for item in batch]
        if isinstance(self._loss, OwnLoss):
            with self._loss.failing_together():
                return self.optimize(sequences, loss, lr_scale, entropy_grad=True)
        bonus = self._loss_config.entropy_coef > 0
        return self.optimize(sequences, loss, lr_scale, entropy_grad=bonus)


def loss_function(config: LossConfig) -> PolicyLoss:
    if config.has_own_loss:
        return OwnLoss(config)
    return partial(BUILT_IN[config.loss].loss, **config.loss_arguments)
