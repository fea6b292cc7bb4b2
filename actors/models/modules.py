"""The models as roles see them: sequences in, one fp32 number for each read out.

Every forward pass calls the same modules once, whatever the batch holds, as ZeRO-3 requires.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from actors.config import ModelConfig
from actors.errors import InputError
from actors.hub.source import ModelSource, fixed_rope_length
from actors.models import attention, last_layer, lora, rope
from actors.models.backbone import text_model
from actors.models.batching import micro_batches
from actors.models.features import Standardizer
from actors.models.flops import FlopMeter
from actors.models.layout import Packing, needed_ids, pad
from actors.models.logprobs import TokenHead
from actors.models.placement import resolve_dtype
from actors.models.probing import Layout, carried_state, choose_layout, longest_packed_row
from actors.models.ragged import upload
from actors.models.splitting import ALONE, Shard, common_heads
from actors.types.transcript import Tokens

Forward = Callable[[Sequence[Tokens]], Any]
OFFSET_KEY = "parley_score_offset"
_SLOWER = {
    "packed": "packs sequences, but computes a prompt once for each sample",
    "padded": "pads sequences instead of packing them",
    "separate": "runs each sequence alone",
}


class RoleModel(nn.Module):
    """A Hugging Face model, and the way in which a micro-batch goes through it."""

    _reads_logits = False

    def __init__(self, pretrained: Any, source: ModelSource, config: ModelConfig) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.source = source
        self._backbone = [text_model(pretrained)]  # In a list, or it would be a child twice over.
        self._autocasts = resolve_dtype(config.dtype) != torch.float32
        self.layout_name: Layout = "padded"
        """`shared` is `packed` with each prompt computed once. Only `probe` chooses either."""
        self._wanted: list[Layout] = ["shared", "packed"] if config.share_prompts else ["packed"]
        if not config.packing:
            self._wanted = []
        self._obstacle: str | None = None
        """What rules out the first of the wanted layouts."""
        self.fixed_rope_length = fixed_rope_length(source.config)
        self._longest_row = longest_packed_row(self.backbone.config)
        self._budget = config.token_budget
        self.group = ALONE
        """The ranks over which each packed row is split. All get the same sequences and outputs."""
        self._seen: list[Tensor] | None = None
        self.meter = FlopMeter(pretrained, resolve_dtype(config.dtype), getattr(config, "gpus", 1))
        # A backward pass costs one forward pass for the inputs, and one for weights that train.
        self._backward_cost = 1 if getattr(config, "lora", None) else 2

    @property
    def backbone(self) -> Any:
        return self._backbone[0]

    def train(self, mode: bool = True) -> Self:
        """Only what gradient checkpointing asks is in training mode: routers would add noise."""
        for module in self.modules():
            asked = isinstance(module, RoleModel | PreTrainedModel)
            module.training = mode and (asked or hasattr(module, "gradient_checkpointing"))
        return self

    def current_name(self, saved: str) -> str | None:
        """A checkpoint's name for a parameter, as it is now. None: of a tower that is now frozen.

        Earlier releases loaded some wrappers without their towers, and trained those of others.
        """
        text = next(name for name, module in self.named_modules() if module is self.backbone)
        wrapper = "pretrained.model."
        if not (text.startswith(wrapper) and saved.startswith(wrapper)) or saved.startswith(text):
            return saved
        inner = saved.removeprefix(wrapper)
        return None if hasattr(self.pretrained.model, inner.split(".")[0]) else f"{text}.{inner}"

    def probe(self, run: Forward) -> None:
        """Choose the fastest layout that gives what separate sequences give.

        `run` is the root forward: this module, or the engine around it.
        """
        if self.may_pack():
            self.layout_name, self._obstacle = choose_layout(
                partial(self._observe, run), self._wanted, self._vocab_size, self._rounded
            )

    def may_pack(self) -> bool:
        """As far as that shows without weights."""
        if self._wanted and not self._obstacle:
            self._obstacle = carried_state(self.backbone) or attention.install(self.backbone)
        return bool(self._wanted) and not self._obstacle

    def split_obstacle(self) -> str | None:
        """Why no row can be split over ranks. `probe` may find one that the config did not show."""
        if self.layout_name not in ("shared", "packed") and not self.may_pack():
            return f"that takes packing, and {self._obstacle}"
        if self._longest_row < math.inf:
            return "its attention's temperature depends on a token's place in the row"
        return None

    def require_split(self, role: str, ranks: int) -> None:
        if ranks == 1:
            return
        key = "sequence_parallel" if role == "model" else f"{role}.sequence_parallel"
        if obstacle := self.split_obstacle():
            raise InputError(
                f"{key}: {self.source.base!r} cannot split a sequence over workers: {obstacle}. "
                "Set it to 1, and save memory with gradient_checkpointing"
            )
        if (heads := common_heads(self.backbone.config)) % ranks:
            divisors = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            raise InputError(
                f"{key}: {ranks} workers cannot divide the {heads} attention heads of "
                f"{self.source.base!r}. Use one of {divisors}"
            )

    def notes(self) -> list[str]:
        """Where the layout is slower than the config asks for, and why."""
        notes = []
        if self._obstacle and (self._wanted or self.layout_name == "separate"):
            notes.append(f"{_SLOWER[self.layout_name]}, because {self._obstacle}")
        if self.layout_name == "shared" and self.fixed_rope_length:
            notes.append(
                f"shares no prompts beside a sequence of over {self.fixed_rope_length} tokens, "
                "because its RoPE changes at that length"
            )
        if self.layout_name in ("shared", "packed") and self._longest_row < self._budget:
            notes.append(
                f"pads micro-batches of over {self._longest_row} tokens, because its attention's "
                "temperature depends on a token's place in the row"
            )
        return notes

    def micro_batches(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        """Indices of the sequences, for forward passes that keep each rank to its budget."""
        longest = max((len(sequence.ids) for sequence in sequences), default=0)
        shares = self._shares_prompts(longest) and self._longest_row == math.inf
        return micro_batches(sequences, self._budget * self.group.size, shares)

    def hidden_states(self, sequences: Sequence[Tokens]) -> tuple[Tensor, Shard]:
        """[reads, width] The backbone's output at the reads of this rank's shard, in order."""
        lengths = [len(sequence.ids) for sequence in sequences]
        with ExitStack() as contexts:
            if self.layout_name == "padded" or sum(lengths) > self._longest_row:
                rows = [needed_ids(sequence) for sequence in sequences]
                inputs = pad(rows, self._pad_id, self._device)
                width = inputs["input_ids"].shape[1]
                reads = np.concatenate([s.reads + row * width for row, s in enumerate(sequences)])
                own_lengths = upload(np.array(lengths), self._device)[:, None].expand(-1, width)
                spans = [range(len(row)) for row in rows]
                shard = Shard.of(ALONE, len(rows) * width, reads)
            else:
                shares = self._shares_prompts(max(lengths))
                packing = Packing.of(sequences, shares, self._device, self.group.size)
                shard = Shard.of(self.group, packing.ids.shape[1], packing.reads)
                inputs = {name: row[:, shard.tokens] for name, row in packing.inputs.items()}
                spans, own_lengths = packing.spans, packing.lengths[:, shard.tokens]
                checkpointed = self.backbone.is_gradient_checkpointing
                contexts.enter_context(attention.packed(packing, self.group, checkpointed))
                contexts.enter_context(last_layer.only_at(self.backbone, shard.reads))
            if self._stretches(max(lengths)):
                contexts.enter_context(rope.by_sequence(self.backbone, own_lengths))
            states = self.backbone(**inputs, use_cache=False)[0]
        at = upload(shard.reads, states.device, torch.long)
        hidden: Tensor = states.flatten(0, 1).index_select(0, at)
        self._account(hidden if self._seen is None else shard.joined(hidden)[0], spans)
        return hidden, shard

    def _account(self, output: Tensor, spans: Sequence[range]) -> None:
        """Show a forward pass to the probe, or count it and any backward pass that follows."""
        if self._seen is not None:
            self._seen.append(output)
            return
        meter, ranks = self.meter, self.group.size
        flops = meter.forward(spans) / ranks + meter.forward([], len(output) * self._reads_logits)
        meter.add(flops, tokens=sum(map(len, spans)) // ranks)
        if output.requires_grad:
            backward = self._backward_cost * flops
            output.register_hook(lambda _: meter.add(backward))

    def _stretches(self, longest: int) -> bool:
        return longest > (self.fixed_rope_length or math.inf)

    def _shares_prompts(self, longest: int) -> bool:
        return self.layout_name == "shared" and not self._stretches(longest)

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

    _reads_logits = True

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
        hidden, shard = self.hidden_states(sequences)
        if self._hidden_factor != 1:
            hidden = hidden * self._hidden_factor
        targets = np.concatenate([sequence.ids[sequence.reads + 1] for sequence in sequences])
        own = upload(targets[shard.holds], hidden.device, torch.long)
        logprobs, entropies = shard.joined(*self.token_head(hidden, own, entropy_grad))
        return logprobs, entropies

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        """Within this block, the model is the one that was loaded."""
        with lora.muted(self.pretrained):
            yield

    @property
    def _vocab_size(self) -> int:
        return self.token_head.vocab_size


class Fp32Linear(nn.Linear):
    """A head's last layer. In bf16, a score near 10 could only move in steps of 0.06."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        with torch.autocast(input.device.type, enabled=False):
            return nn.functional.linear(input.float(), self.weight.float(), bias)


class HeadModel(RoleModel):
    """A backbone under a small head. As it stands, a critic: one value for each read."""

    new_head = False
    """Whether the head was made here, and not read from the model's files."""
    standardizer: Standardizer | None = None
    """What the hidden states pass through before the head. A trainer gives one to a new head."""

    @property
    def head(self) -> nn.Module:
        return head_of(self.pretrained)

    @property
    def offset(self) -> float:
        """What centres the scores, as reward training stored it. `forward` does not apply it."""
        return float(getattr(self.pretrained.config, OFFSET_KEY, 0.0))

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """[reads]"""
        return self._head_at_reads(sequences).squeeze(-1)

    def sample_states(self, run: Forward, sequences: Sequence[Tokens]) -> Tensor:
        """[reads, width] From padded rows, whichever layout the model trains in."""
        layout = self.layout_name
        states = self._observe(run, "padded", sequences)
        self.layout_name = layout
        return states

    def _head_at_reads(self, sequences: Sequence[Tokens]) -> Tensor:
        states, shard = self.hidden_states(sequences)
        outputs = self.head(self.standardizer(states) if self.standardizer else states)
        return shard.joined(outputs)[0]


def head_names(classifier: Any) -> list[str]:
    """The children of a Hugging Face classifier that hold weights, other than its backbone."""
    if classifier.can_generate() and hasattr(classifier, "score"):
        return ["score"]  # It was a language model, whose other children may be towers.
    backbone = text_model(classifier)
    return [
        name
        for name, child in classifier.named_children()
        if backbone not in child.modules() and any(True for _ in child.parameters())
    ]


def head_of(classifier: Any) -> nn.Module:
    layers: list[nn.Module] = [classifier.get_submodule(name) for name in head_names(classifier)]
    return layers[0] if len(layers) == 1 else nn.ModuleList(layers)
