"""Reward models: sequences in, one fp32 score for each out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.config import ModelConfig, TrainerConfig
from actors.errors import InputError
from actors.hub.source import ModelSource
from actors.models.layout import needed_ids, pad
from actors.models.modules import Forward, HeadModel
from actors.models.probing import probe_sequences
from actors.types.transcript import Tokens


class ScoreModel(HeadModel):
    """A reward model whose head reads the hidden state of one token."""

    outputs = 1
    label: int | None = None
    """The output whose probability is the score. None: the only output's logit."""
    skips_pad_id = False
    """Read the last token that is not the config's pad id, as transformers' classifiers do.

    Where that id is also the end of text, such a head was trained on the token before it.
    """

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """[sequences]"""
        logits = self._logits(sequences).float()
        if self.label is None:
            return logits.squeeze(-1)
        if self.pretrained.config.problem_type == "regression":
            return logits[:, self.label]
        if self.pretrained.config.problem_type == "multi_label_classification":
            return logits[:, self.label].sigmoid()
        return logits.softmax(-1)[:, self.label]

    def _logits(self, sequences: Sequence[Tokens]) -> Tensor:
        if self._seen is None:  # The probe keeps its own reads.
            sequences = [replace(s, reads=np.array([self._scored(s)], np.int32)) for s in sequences]
        return self._head_at_reads(sequences)

    def _scored(self, sequence: Tokens) -> int:
        ids = needed_ids(sequence) if len(sequence.reads) else sequence.ids
        pad_id = getattr(self.pretrained.config.get_text_config(), "pad_token_id", None)
        if self.skips_pad_id and pad_id is not None:
            return int(np.flatnonzero(ids != pad_id).max(initial=0))
        return len(ids) - 1


class PooledScoreModel(ScoreModel):
    """A reward model that pools in its own way, as encoders do, and so is called whole."""

    def __init__(self, pretrained: Any, source: ModelSource, config: ModelConfig) -> None:
        super().__init__(pretrained, source, config)
        self._sharded = isinstance(config, TrainerConfig) and config.zero_stage == 3
        self._obstacle = "it pools the tokens in its own way"
        if self.fixed_rope_length:
            self._separate("its RoPE would change with the longest sequence of a batch")

    def probe(self, run: Forward) -> None:
        """Find out whether padding changes a score, as it does after a convolution."""
        if self.layout_name != "separate" and (obstacle := self._padding_obstacle(run)):
            self._separate(obstacle)

    def _separate(self, obstacle: str) -> None:
        if self._sharded:
            raise InputError(
                f"zero_stage: {self.source.base!r} must score each sequence alone, because "
                f"{obstacle}, and ZeRO-3 cannot do that. Set it to 2"
            )
        self.layout_name, self._obstacle = "separate", obstacle

    def _padding_obstacle(self, run: Forward) -> str | None:
        sequences = probe_sequences(self._vocab_size)
        config = self.pretrained.config
        if config.is_encoder_decoder:  # These pool at the end-of-text token, and insist on one.
            for sequence in sequences:
                sequence.ids[sequence.ids == config.eos_token_id] += 1
                sequence.ids[-1] = config.eos_token_id
        if self.source.causal and getattr(config.get_text_config(), "pad_token_id", None) is None:
            return "its config has no pad_token_id"
        try:
            expected = self._observe(run, "separate", sequences)
            error = (self._observe(run, "padded", sequences) - expected).abs().max()
        except (AssertionError, IndexError, ValueError) as failure:
            # Some models look for their chat markup, which the probe's random ids lack.
            return f"its code does not take a trial batch ({failure})"
        if error <= (0.05 if self._rounded else 1e-4) * expected.abs().max().clamp(min=1):
            return None
        return "padding changes its scores"

    def _logits(self, sequences: Sequence[Tokens]) -> Tensor:
        batches = [[s] for s in sequences] if self.layout_name == "separate" else [sequences]
        logits = torch.cat([self._pooled(batch) for batch in batches])
        self._account(logits, [range(len(sequence.ids)) for sequence in sequences])
        return logits

    def _pooled(self, batch: Sequence[Tokens]) -> Tensor:
        """[sequences, outputs]"""
        inputs = pad([sequence.ids for sequence in batch], self._pad_id, self._device)
        if types := [s.token_types for s in batch if s.token_types is not None]:
            inputs["token_type_ids"] = pad(types, 0, self._device)["input_ids"]
        output = self.pretrained(**inputs)
        scores = _scores_in(output)
        if scores is None or scores.numel() != len(batch) * self.outputs:
            found = "none" if scores is None else f"the shape {list(scores.shape)}"
            raise InputError(
                f"{self.source.base!r} should return `score` or `logits` of the shape "
                f"{[len(batch), self.outputs]}, and returns {found}. If it has several outputs, "
                "name them in its config's id2label. Otherwise call it from a rule"
            )
        return scores.reshape(len(batch), self.outputs)


def _scores_in(output: Any) -> Tensor | None:
    """A model's own code may return more than a classifier does."""
    found = (output, *(getattr(output, name, None) for name in ("score", "end_scores", "logits")))
    return next((each for each in found if isinstance(each, Tensor)), None)
