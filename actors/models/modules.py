"""The models as roles see them: sequences in, one fp32 number for each read out.

Every forward pass calls the same modules once, whatever the batch holds, as ZeRO-3 requires.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actors.bridge.transcript import Tokens
from actors.config import ModelConfig
from actors.errors import InputError
from actors.models import attention, last_layer, lora
from actors.models.backbone import text_model
from actors.models.layout import Packing, needed_ids, pad
from actors.models.logprobs import TokenHead
from actors.models.placement import resolve_dtype
from actors.models.probing import Layout, choose_layout, probe_sequences
from actors.models.source import ModelSource

Forward = Callable[[Sequence[Tokens]], Any]
OFFSET_KEY = "parley_score_offset"


class RoleModel(nn.Module):
    """A Hugging Face model, and the way in which a micro-batch goes through it."""

    def __init__(self, pretrained: Any, source: ModelSource, config: ModelConfig) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.source = source
        self._backbone = [text_model(pretrained)]  # In a list, or it would be a child twice over.
        self._autocasts = resolve_dtype(config.dtype) != torch.float32
        self.layout_name: Layout = "padded"
        """`shared` is `packed` with each prompt computed once. Only `probe` chooses either."""
        self._candidates: list[Layout] = []
        if config.packing and source.causal and attention.install(self.backbone):
            self._candidates = ["shared", "packed"] if config.share_prompts else ["packed"]
        self._seen: list[Tensor] | None = None

    @property
    def backbone(self) -> Any:
        return self._backbone[0]

    def probe(self, run: Forward) -> None:
        """Choose the fastest layout that gives what separate sequences give.

        `run` is the root forward: this module, or the engine around it.
        """
        if self._candidates:
            self.layout_name = choose_layout(
                partial(self._observe, run), self._candidates, self._vocab_size, self._rounded
            )

    def hidden_states(self, sequences: Sequence[Tokens]) -> Tensor:
        """[reads, width] The backbone's output at every read, in order."""
        backbone = self.backbone
        if self.layout_name == "padded":
            inputs = pad([needed_ids(s) for s in sequences], self._pad_id, self._device)
            width = inputs["input_ids"].shape[1]
            flat = np.concatenate([s.reads + row * width for row, s in enumerate(sequences)])
            reads = torch.as_tensor(flat, dtype=torch.long)
            states = backbone(**inputs, use_cache=False)[0]
        else:
            packing = Packing.of(sequences, self.layout_name == "shared", self._device)
            reads = packing.reads
            with attention.packed(packing), last_layer.only_at(backbone, reads):
                states = backbone(
                    input_ids=packing.ids,
                    position_ids=packing.positions,
                    # Without a mask, transformers would infer a packing of its own.
                    attention_mask=torch.ones_like(packing.ids),
                    use_cache=False,
                )[0]
        hidden: Tensor = states.flatten(0, 1).index_select(0, reads.to(states.device))
        if self._seen is not None:
            self._seen.append(hidden)
        return hidden

    @property
    def _device(self) -> torch.device:
        return torch.device(self.pretrained.get_input_embeddings().weight.device)

    @property
    def _pad_id(self) -> int:
        return max(getattr(self.pretrained.config.get_text_config(), "pad_token_id", 0) or 0, 0)

    @property
    def _rounded(self) -> bool:
        dtype = self.pretrained.get_input_embeddings().weight.dtype
        quantized = getattr(self.pretrained, "is_quantized", False)
        # A trainer without ZeRO keeps fp32 weights, and computes in the configured precision.
        return quantized or torch.float32 != dtype or self._autocasts

    @property
    def _vocab_size(self) -> int:
        return int(self.pretrained.config.get_text_config().vocab_size)

    def _observe(self, run: Forward, layout: Layout, sequences: Sequence[Tokens]) -> Tensor:
        """Hidden states rather than outputs, because a head of zeros would hide a leak."""
        self.layout_name, self._seen = layout, []
        try:
            with torch.no_grad():
                run(sequences)
            return torch.cat(self._seen).float()
        finally:
            self._seen = None


class LanguageModel(RoleModel):
    """A policy, a reference, or a model in supervised training."""

    def __init__(
        self,
        pretrained: Any,
        source: ModelSource,
        config: ModelConfig,
        token_head: TokenHead,
        hidden_factor: float,
    ) -> None:
        super().__init__(pretrained, source, config)
        self.token_head = token_head
        self._hidden_factor = hidden_factor

    def forward(
        self, sequences: Sequence[Tokens], entropy_grad: bool = False
    ) -> tuple[Tensor, Tensor]:
        """[reads] each: the log-prob of `ids[read + 1]`, and the entropy there, in nats."""
        hidden = self.hidden_states(sequences)
        if self._hidden_factor != 1:
            hidden = hidden * self._hidden_factor
        targets = np.concatenate([sequence.ids[sequence.reads + 1] for sequence in sequences])
        logprobs, entropies = self.token_head(
            hidden, torch.as_tensor(targets, dtype=torch.long), entropy_grad
        )
        return logprobs, entropies

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        """Within this block, the model is the one that was loaded."""
        with lora.muted(self.pretrained):
            yield

    @property
    def _vocab_size(self) -> int:
        return self.token_head.vocab_size


class HeadModel(RoleModel):
    """A backbone under a small head. As it stands, a critic: one value for each read."""

    new_head = False
    """Whether the head was made here, and not read from the model's files."""

    @property
    def head(self) -> nn.Module:
        return head_of(self.pretrained)

    @property
    def offset(self) -> float:
        """What centres the scores, as reward training stored it. `forward` does not apply it."""
        return float(getattr(self.pretrained.config, OFFSET_KEY, 0.0))

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """[reads]"""
        values: Tensor = self.head(self.hidden_states(sequences))
        return values.float().squeeze(-1)


class ScoreModel(HeadModel):
    """A reward model whose head reads the hidden state of one token."""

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
        logits: Tensor = self.head(self.hidden_states(sequences))
        return logits

    def _scored(self, sequence: Tokens) -> int:
        ids = needed_ids(sequence) if len(sequence.reads) else sequence.ids
        pad_id = getattr(self.pretrained.config.get_text_config(), "pad_token_id", None)
        if self.skips_pad_id and pad_id is not None:
            return int(np.flatnonzero(ids != pad_id).max(initial=0))
        return len(ids) - 1


class PooledScoreModel(ScoreModel):
    """A reward model that pools in its own way, as encoders do, and so is called whole."""

    def probe(self, run: Forward) -> None:
        """Find out whether padding changes a score, as it does after a convolution."""
        sequences = probe_sequences(self._vocab_size)
        config = self.pretrained.config
        if config.is_encoder_decoder:  # These pool at the end-of-text token, and insist on one.
            for sequence in sequences:
                sequence.ids[sequence.ids == config.eos_token_id] += 1
                sequence.ids[-1] = config.eos_token_id
        expected = self._observe(run, "separate", sequences)
        if getattr(config, "pad_token_id", None) is not None or not self.source.causal:
            error = (self._observe(run, "padded", sequences) - expected).abs().max()
            if error <= (0.05 if self._rounded else 1e-4) * expected.abs().max().clamp(min=1):
                return
        if any(hasattr(parameter, "ds_id") for parameter in self.parameters()):
            raise InputError(
                f"{self.source.base!r} must score each sequence alone, because padding changes "
                "its scores, and ZeRO-3 cannot do that. Set zero_stage=2"
            )
        self.layout_name = "separate"

    def _logits(self, sequences: Sequence[Tokens]) -> Tensor:
        rows = [sequence.ids for sequence in sequences]
        batches = [[row] for row in rows] if self.layout_name == "separate" else [rows]
        logits = torch.cat(
            [self.pretrained(**pad(batch, self._pad_id, self._device)).logits for batch in batches]
        )
        if self._seen is not None:
            self._seen.append(logits)
        return logits


def head_names(classifier: Any) -> list[str]:
    """The children of a Hugging Face classifier that hold weights, other than its backbone."""
    return [
        name
        for name, child in classifier.named_children()
        if child is not classifier.base_model and any(True for _ in child.parameters())
    ]


def head_of(classifier: Any) -> nn.Module:
    layers: list[nn.Module] = [classifier.get_submodule(name) for name in head_names(classifier)]
    return layers[0] if len(layers) == 1 else nn.ModuleList(layers)
