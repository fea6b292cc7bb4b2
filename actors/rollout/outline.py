"""What a vLLM engine has to know of a LoRA policy before any weights come."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from actors.config import PolicyConfig
from actors.models import lora, naming
from actors.models.loading import load_language_model

ADAPTER_ID = 1


@dataclass(frozen=True)
class Outline:
    """The policy as a sync would bring it, in tensors that have only shapes."""

    tensors: dict[str, Tensor]
    adapters: dict[str, lora.Adapter]
    """By target."""
    architecture: str | None
    saved_names: dict[str, str]
    """By target: its name in a checkpoint. One that is split or joined there keeps its own."""

    @classmethod
    def of(cls, policy: PolicyConfig, vocab_size: int, dtype: torch.dtype) -> Self:
        model = load_language_model("policy", policy, vocab_size=vocab_size, dtype=dtype, dry=True)
        tensors = {name: _form(each) for name, each in lora.plain_tensors(model).items()}
        adapters = {
            each.target: replace(each, a=_form(each.a), b=_form(each.b))
            for each in lora.adapters(model)
        }
        architecture = naming.describe(model.pretrained)
        saved = {each: name for name, each in naming.as_saved(tensors.items(), architecture)}
        names = {target: saved.get(tensors[target], target) for target in adapters}
        return cls(tensors, adapters, architecture, names)


def _form(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")
