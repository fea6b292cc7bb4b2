"""The best evaluation so far, whose checkpoint is kept."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, float]
    score: float
    """The mean over the rows that have one. Higher is better."""
    basis: str
    """A digest of what is measured."""
    settings: str | None = None
    """A digest of how responses are sampled and scored."""
    scored: float = 1.0
    """The share of the rows that have a score."""
    lowest: float | None = None
    """The lowest of a row's scores, where rows can be dropped."""
    samples: Sequence[Mapping[str, Any]] = ()
    """Every response, for `eval_samples.jsonl`."""


@dataclass
class Best:
    basis: str
    settings: str | None = None
    step: int | None = None
    score: float | None = None
    scored: float = 1.0
    initial: float | None = None
    """The score before training, of which there is no checkpoint."""
    initially_scored: float = 1.0
    lowest: float | None = None
    """Of any row in any evaluation. A dropped row counts as this, so dropping cannot win."""
    earlier: list[int] = field(default_factory=list)
    """Steps that were best before what is measured changed."""

    @property
    def kept(self) -> list[int]:
        """The steps whose checkpoints stay."""
        return self.earlier + ([] if self.step is None else [self.step])

    def compares_with(self, evaluation: Evaluation) -> bool:
        """Older checkpoints do not record the settings."""
        return self.basis == evaluation.basis and self.settings in (None, evaluation.settings)

    def offer(self, step: int, evaluation: Evaluation) -> bool:
        """Whether this step is now the best."""
        score, scored, self.settings = evaluation.score, evaluation.scored, evaluation.settings
        if not math.isfinite(score):
            return False
        self.lowest = min(
            (x for x in (self.lowest, evaluation.lowest) if x is not None), default=None
        )
        if step == 0:
            self.initial, self.initially_scored = score, scored
        elif self.score is None or self._rank(score, scored) > self._rank(self.score, self.scored):
            self.step, self.score, self.scored = step, score, scored
        return self.step == step

    @property
    def caveat(self) -> str | None:
        if self.initial is None or self.score is None:
            return None
        if self._rank(self.score, self.scored) > self._rank(self.initial, self.initially_scored):
            return None
        return f"even the best evaluation, after step {self.step}, did not beat the initial model's"

    def _rank(self, score: float, scored: float) -> tuple[float, float]:
        lowest = score if self.lowest is None else self.lowest
        return score - (1 - scored) * (score - lowest), scored

    def to_json(self) -> dict[str, Any]:
        """A manifest calls the score `merit`."""
        return {"merit" if key == "score" else key: value for key, value in asdict(self).items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{"score" if key == "merit" else key: value for key, value in stored.items()})
