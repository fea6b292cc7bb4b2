"""The critic: one value for each of the policy's actions, in a vocabulary of its own."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from actors.bridge import CriticCodec, Floats, Transcript, Vocabulary
from actors.bridge.crossing import cross, total_counts
from actors.config import CriticConfig, LossConfig
from actors.models.features import Standardizer
from actors.models.loading import load_value_model
from actors.models.ragged import by_episode, flat, spread
from actors.rendezvous import World
from actors.training.engine import weights_dtype
from actors.training.losses import value_loss
from actors.training.trainer import Trainer
from actors.types.batches import Update, Weighted
from actors.types.trajectory import Dropped, Trajectory, Values


class Critic(Trainer):
    def __init__(
        self, config: CriticConfig, loss: LossConfig, max_new_tokens: int, seed: int, world: World
    ) -> None:
        self.codec = CriticCodec(Vocabulary.load("critic", config), config, max_new_tokens)
        self._on_overflow = config.on_overflow
        self._clip = loss.value_clip
        dtype = weights_dtype(config)
        model = load_value_model("critic", config, seed=seed, dtype=dtype, deferred=True)
        super().__init__("critic", model, config, world, _head_lr(config, model.new_head))
        if model.new_head:
            self._standardize(self.codec.vocabulary, Standardizer.for_values)

    def reconfigure(self, config: CriticConfig) -> None:
        self.set_rates(config.lr, _head_lr(config, self.model.new_head))

    def notes(self) -> list[str]:
        head = ["has a new value head, which this run trains"] if self.model.new_head else []
        return head + super().notes()

    def values(self, transcripts: Sequence[Transcript]) -> list[Values | Dropped]:
        encoded, dropped, seconds = cross(
            "critic", self.codec.sequences, transcripts, self._on_overflow
        )
        found: dict[int, Values | Dropped] = dict(dropped)
        outputs = by_episode(partial(self.infer, will_train=True), list(encoded.values()))
        for (index, sequences), values in zip(encoded.items(), outputs, strict=True):
            found[index] = Values(values, total_counts(sequences, seconds))
        return [found[index] for index in range(len(transcripts))]

    def update(self, batch: Sequence[Weighted[Trajectory]], lr_scale: float) -> Update[Floats]:
        def loss(indices: list[int], values: Tensor) -> dict[str, Tensor]:
            examples = [batch[index].example for index in indices]
            lengths = [len(example.returns) for example in examples]
            weights = spread([batch[index].weight for index in indices], lengths, values)
            old_values = flat((example.values for example in examples), values)
            returns = flat((example.returns for example in examples), values)
            terms, clipped = value_loss(values, old_values, returns, self._clip)
            return {"loss": (weights * terms).sum(), "clip_fraction": (weights * clipped).sum()}

        sequences = [self.codec.sequences(item.example.transcript) for item in batch]
        return self.optimize(sequences, loss, lr_scale)


def _head_lr(config: CriticConfig, is_new: bool) -> float:
    return config.lr * (10 if is_new else 1) if config.head_lr is None else config.head_lr
