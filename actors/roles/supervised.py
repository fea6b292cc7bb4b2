"""The two stages before PPO: imitating responses, and learning a reward from preferences."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from actors.bridge import Floats, Row, ScorerCodec, SupervisedCodec, Tokens, Transcript, Vocabulary
from actors.config import TrainerConfig
from actors.models.features import Standardizer
from actors.models.loading import load_language_model, load_score_model
from actors.models.ragged import spread
from actors.models.scoring import PooledScoreModel
from actors.rendezvous import World
from actors.storage import Location
from actors.training.engine import weights_dtype
from actors.training.losses import preference_loss
from actors.training.trainer import Trainer
from actors.types.batches import Demonstration, Pair, Update, Weighted

E = TypeVar("E")
P = TypeVar("P")


class SupervisedTrainer(Trainer, ABC, Generic[E, P]):
    """It trains on examples of type E, and predicts a P for each."""

    @abstractmethod
    def predict(self, examples: Sequence[E]) -> list[P]: ...

    @abstractmethod
    def update(self, batch: Sequence[Weighted[E]], lr_scale: float) -> Update[Floats]: ...


class SftTrainer(SupervisedTrainer[Demonstration, Floats]):
    def __init__(
        self, config: TrainerConfig, add_tokens: list[str], seed: int, world: World
    ) -> None:
        vocabulary = Vocabulary.load("model", config, add_tokens=add_tokens)
        self.codec = SupervisedCodec(vocabulary, config)
        model = load_language_model(
            "model",
            config,
            vocab_size=vocabulary.size,
            seed=seed,
            grow=bool(add_tokens),
            dtype=weights_dtype(config),
            deferred=True,
        )
        super().__init__("model", model, config, world)

    def predict(self, examples: Sequence[Demonstration]) -> list[Floats]:
        """[response tokens] for each example: their log-probs."""
        return self.infer([self._encode(example) for example in examples])

    def update(self, batch: Sequence[Weighted[Demonstration]], lr_scale: float) -> Update[Floats]:
        sequences = [self._encode(item.example) for item in batch]

        def loss(indices: list[int], output: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
            logprobs, _ = output
            lengths = [len(sequences[index].reads) for index in indices]
            weights = spread([batch[index].weight for index in indices], lengths, logprobs)
            return {"loss": -(weights * logprobs).sum()}

        return self.optimize([[tokens] for tokens in sequences], loss, lr_scale)

    def _encode(self, example: Demonstration) -> Tokens:
        return self.codec.encode(example.row.prompt, example.response, example.row.tools)


class RewardModelTrainer(SupervisedTrainer[Pair, tuple[float, float]]):
    def __init__(self, config: TrainerConfig, seed: int, world: World) -> None:
        self.codec = ScorerCodec(Vocabulary.load("model", config), config)
        dtype = weights_dtype(config)
        model = load_score_model(
            "model", config, new_head=True, seed=seed, dtype=dtype, deferred=True
        )
        self._text_config = model.pretrained.config.get_text_config()
        self._text_config.pad_token_id = self._choose_pad_id()
        super().__init__("model", model, config, world)
        if model.new_head and not isinstance(model, PooledScoreModel):
            self._standardize(self.codec.vocabulary, Standardizer.for_scores)

    def save(self, folder: Location) -> dict[str, Any]:
        return super().save(folder) | {"pad_token_id": self._text_config.pad_token_id}

    def load(self, folder: Location, counters: dict[str, Any]) -> None:
        """The pad id decides which token the head reads. An older checkpoint kept the model's."""
        own = getattr(self.model.source.config.get_text_config(), "pad_token_id", None)
        self._text_config.pad_token_id = counters.get("pad_token_id", own)
        super().load(folder, counters)

    def predict(self, examples: Sequence[Pair]) -> list[tuple[float, float]]:
        """The chosen and the rejected response's score, for each example."""
        scores = self.infer([tokens for example in examples for tokens in self._encode(example)])
        return [(a.item(), b.item()) for a, b in zip(scores[::2], scores[1::2], strict=True)]

    def update(self, batch: Sequence[Weighted[Pair]], lr_scale: float) -> Update[Floats]:
        def loss(indices: list[int], scores: Tensor) -> dict[str, Tensor]:
            chosen, rejected = scores[::2], scores[1::2]
            items, once = [batch[index] for index in indices], [1] * len(indices)
            weights = spread([item.weight for item in items], once, scores)
            margins = spread([item.example.margin or 0 for item in items], once, scores)
            return {
                "loss": (weights * preference_loss(chosen, rejected, margins)).sum(),
                "accuracy": (weights * (chosen > rejected)).sum(),
            }

        return self.optimize([self._encode(item.example) for item in batch], loss, lr_scale)

    def _encode(self, example: Pair) -> list[Tokens]:
        return [self.codec.encode(side) for side in example.transcripts]

    def _choose_pad_id(self) -> int | None:
        """transformers needs one to score a batch, and reads the last token that is not it.

        So it is a control token, and if possible not the one that ends a conversation.
        """
        vocabulary = self.codec.vocabulary
        controls = sorted(vocabulary.segmenter.controls.values())
        own: int | None = getattr(self._text_config, "pad_token_id", None)
        if own in controls:
            return own
        last = self.codec.encode(Transcript(Row("a"), b"a")).ids[-1]
        usual = vocabulary.tokenizer.pad_token_id
        return min(controls, key=lambda index: (index == last, index != usual), default=None)
