"""Measuring what a language model does around its output layer, so that we can do the same."""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from actors.errors import InputError
from actors.models.backbone import text_model
from actors.models.logprobs import Squash

_TINY, _HUGE = 2.0**-12, 2.0**24


@dataclass
class _States(BaseModelOutputWithPast):  # type: ignore[misc]
    """Stands for any family's output: the fields that it lacks are None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


@torch.no_grad()
def measure_head(role: str, pretrained: Any) -> tuple[float, Squash]:
    """The factor on the hidden states before the output layer, and what follows that layer.

    Families keep these under many config keys, or none. So we swap the outputs of the text model
    and of that layer for known numbers, and see what the model makes of them. Neither of the two
    runs, so this needs no weights and no kernel.
    """
    layer, backbone = pretrained.get_output_embeddings(), text_model(pretrained)
    refusal = InputError(
        f"{role}: the logits of {type(pretrained).__name__} are not a linear map of its text "
        "model's last hidden states, scaled or soft-capped, so Parley cannot compute them. "
        "Use another model"
    )
    if type(layer) is not nn.Linear or backbone is pretrained:
        raise refusal
    device = torch.device("cpu") if pretrained.device.type == "meta" else pretrained.device
    ids = torch.tensor([[3, 4]], device=device)
    hidden = torch.linspace(-1, 2, 2 * layer.in_features).view(1, 2, -1)
    hidden = hidden.to(device, layer.weight.dtype)
    known = torch.linspace(-60, 60, layer.out_features, device=device)
    known[0], known[1] = _TINY, _HUGE
    inputs = []

    def read_text(*_: Any, inputs_embeds: Tensor | None = None, **__: Any) -> _States:
        # A wrapper embeds the ids itself, and must do so as the text model would.
        if inputs_embeds is not None and not torch.equal(
            inputs_embeds, backbone.get_input_embeddings()(ids)
        ):
            raise refusal
        return _States(hidden.clone())

    def project(states: Tensor) -> Tensor:
        inputs.append(states.float().to(device))
        return known.expand(*states.shape[:-1], -1).clone()

    arguments = {"input_ids": ids, "use_cache": False}
    with patch.object(backbone, "forward", read_text), patch.object(layer, "forward", project):
        output = torch.func.functional_call(
            pretrained, _ones_for_meta(pretrained), kwargs=arguments, tie_weights=False
        )
    logits, hidden = output.logits[0, -1].float().to(device), hidden.float()
    if len(inputs) != 1 or inputs[0].shape != hidden.shape or logits.shape != known.shape:
        raise refusal

    factor = float(inputs[0].norm() / hidden.norm())
    scale, ceiling = float(logits[0]) / _TINY, float(logits[1])
    squash = Squash(scale, ceiling if ceiling < scale * _HUGE / 2 else None)
    rounding = max(1e-4, 2 * torch.finfo(layer.weight.dtype).eps)
    if not (
        (inputs[0] - factor * hidden).norm() <= rounding * inputs[0].norm()
        and torch.allclose(squash(known), logits, rtol=1e-4, atol=1e-4)
    ):
        raise refusal
    return factor, squash


def _ones_for_meta(model: nn.Module) -> dict[str, Tensor]:
    """Values for the tensors that have none. Each takes the memory of one number."""
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {name: torch.ones((), dtype=t.dtype).expand(t.shape) for name, t in named if t.is_meta}
