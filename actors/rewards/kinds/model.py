"""A reward model or classifier, reading the text through its own tokenizer and template."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from actors.config import FrozenConfig
from actors.errors import InputError
from actors.models.offloading import Offloadable
from actors.rewards.rewarder import Fallback, Rewarder, RewarderConfig
from actors.types.score import Score
from actors.types.transcript import Tokens, Transcript


@dataclass(kw_only=True)
class ModelRewarderConfig(RewarderConfig, FrozenConfig):
    """A reward model or a classifier, of any family."""

    kind: str = "model"
    """The kind of rewarder."""
    label: str | None = None
    """For a classifier: the label whose probability is the score."""
    pair: bool = False
    """For a cross-encoder: give it the prompt and the response as a pair of texts."""
    on_overflow: Fallback = "fail"
    """When a response does not fit the context: `fail`, `drop` it, or use this number."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key in ("template", "template_args", "terminator"):
            if self.pair and getattr(self, key):
                yield f"{key}: with pair, the tokenizer alone frames the two texts. Remove it"
        if isinstance(self.on_overflow, float) and not math.isfinite(self.on_overflow):
            yield f"on_overflow: needs fail, drop or a finite number, not {self.on_overflow}"


class ModelRewarder(Rewarder, Offloadable):
    """Imports its libraries late, because the config loader imports this module too."""

    Config = ModelRewarderConfig
    config: ModelRewarderConfig
    independent = True

    def __init__(self, name: str, config: ModelRewarderConfig) -> None:
        from actors.bridge import PairCodec, ScorerCodec, Vocabulary
        from actors.models.loading import load_score_model

        super().__init__(name, config)
        role = f"rewards.{name}"
        codec = PairCodec if config.pair else ScorerCodec
        self.codec = codec(Vocabulary.load(role, config), config)
        self.model = load_score_model(role, config, label=config.label)
        self.model.probe(self.model)
        self.meter = self.model.meter

    @classmethod
    def check(
        cls, name: str, config: ModelRewarderConfig, columns: Collection[str] | None
    ) -> list[str]:
        from actors.dry_load import check_model

        problems = super().check(name, config, columns)
        try:
            check_model(f"rewards.{name}", config)
        except InputError as error:
            problems.append(str(error))
        return problems

    def notes(self) -> list[str]:
        notes: list[str] = self.model.notes()
        if self.model.source.own_scorer and not self.config.trust_remote_code:
            notes.append("scores with its linear head. To run its own code, set trust_remote_code")
        return notes

    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        from actors.bridge import ContextOverflow

        scores: dict[int, Score] = {}
        encoded: dict[int, Tokens] = {}
        seconds: dict[int, float] = {}
        for i, transcript in enumerate(transcripts):
            start = time.perf_counter()
            try:
                encoded[i] = self.codec.encode(transcript)
            except ContextOverflow as overflow:
                scores[i] = Score(error=str(overflow), overflow=True)
            seconds[i] = time.perf_counter() - start
            self.report_progress()

        values = self._forward(list(encoded.values()))
        for (i, tokens), value in zip(encoded.items(), values, strict=True):
            counts = {**tokens.counts, "seconds": seconds[i]}
            scores[i] = Score.of(value, {f"bridge/{key}": n for key, n in counts.items()})
        return [scores[i] for i in range(len(transcripts))]

    def _forward(self, sequences: list[Tokens]) -> list[float]:
        import torch

        from actors.models.ragged import Outputs

        outputs = Outputs()
        with torch.inference_mode():
            for batch in self.model.micro_batches(sequences):
                scores = self.model([sequences[i] for i in batch]) - self.model.offset
                outputs.add(batch, [1] * len(batch), scores)
                self.report_progress()
            return [score.item() for score in outputs.fetch()]
