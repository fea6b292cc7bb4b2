"""The policy: it trains on the ids that it sampled, and streams its weights to the engines."""

from collections.abc import Sequence

from torch import Tensor

from actors.bridge import Floats, PolicyCodec, ReferenceCodec, Transcript, Vocabulary
from actors.config import LossConfig, PolicyConfig, RolloutConfig
from actors.models.loading import load_language_model
from actors.models.placement import resolve_dtype
from actors.models.ragged import flat, spread
from actors.models.rounding import rounded_otherwise
from actors.rendezvous import World
from actors.roles.reference import reference_logprobs
from actors.training import losses
from actors.training.engine import weights_dtype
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
        self._loss = loss
        model = load_language_model(
            "policy",
            config,
            vocab_size=vocabulary.size,
            temperature=rollout.temperature,
            seed=seed,
            dtype=weights_dtype(config),
        )
        super().__init__("policy", model, config, world)
        self.sender = WeightSender(
            model, self.engine.gathered, resolve_dtype(config.dtype), rollout
        )

    def logprobs(self, transcripts: Sequence[Transcript]) -> list[Floats]:
        return self.infer([self.codec.encode(transcript) for transcript in transcripts])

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
    ) -> Update:
        """Unless the sampler was `exact`ly this policy, importance weights correct for it."""
        config = self._loss

        def loss(indices: list[int], output: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
            logprobs, entropy = output
            examples = [batch[index].example for index in indices]
            lengths = [len(example.advantages) for example in examples]
            weights = spread([batch[index].weight for index in indices], lengths, logprobs)
            advantages = flat((example.advantages for example in examples), logprobs)
            old = logprobs.detach()
            if examples[0].old_logprobs is not None:
                old = flat((example.old_logprobs for example in examples), logprobs)

            terms, clipped = losses.policy_loss(logprobs, old, advantages, config)
            references = [each.reference.logprobs for each in examples if each.reference]
            if references and config.kl_estimator != "k1":  # k1 is in the advantages already.
                reference = flat(references, logprobs)
                terms = terms + kl_coef * losses.kl_loss(logprobs, reference, config.kl_estimator)
            if not exact:
                sampler = flat((example.logprobs for example in examples), logprobs)
                cap = config.max_importance_weight
                terms = terms * losses.importance_weights(old, sampler, cap)
            if config.entropy_coef:
                terms = terms - config.entropy_coef * entropy
            return {
                "loss": (weights * terms).sum(),
                "entropy": (weights * entropy).sum(),
                "clip_fraction": (weights * clipped).sum(),
            }

        sequences = [[self.codec.encode(item.example.transcript)] for item in batch]
        return self.optimize(sequences, loss, lr_scale, entropy_grad=config.entropy_coef > 0)
