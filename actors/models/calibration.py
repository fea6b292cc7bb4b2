"""Measuring what a language model does around its output layer, so that we can do the same."""

from typing import Any

import torch
from torch import Tensor, nn

from actors.errors import InputError
from actors.models.backbone import text_model
from actors.models.logprobs import Squash

_TINY, _HUGE = 2.0**-12, 2.0**24


@torch.no_grad()
def measure_head(role: str, pretrained: Any) -> tuple[float, Squash]:
    """The factor on the hidden states before the output layer, and what follows that layer.

    Families keep these under many config keys, or none. So we swap the layer's output for known
    numbers and see what the model returns.
    """
    layer = pretrained.get_output_embeddings()
    refusal = InputError(
        f"{role}: the logits of {type(pretrained).__name__} are not a linear map of its last "
        "hidden states, scaled or soft-capped, so Parley cannot compute them. Use another model"
    )
    if type(layer) is not nn.Linear:
        raise refusal
    known = torch.linspace(-60, 60, layer.out_features)
    known[0], known[1] = _TINY, _HUGE
    inputs = []

    def swap(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        inputs.append(arguments[0].float().cpu())
        return known.to(output.device).expand_as(output).clone()

    ids = torch.tensor([[3, 4]], device=pretrained.device)
    with layer.register_forward_hook(swap):
        logits = pretrained(input_ids=ids, use_cache=False).logits[0, -1].float().cpu()
    hidden = text_model(pretrained)(input_ids=ids, use_cache=False)[0].float().cpu()
    if len(inputs) != 1 or inputs[0].shape != hidden.shape or logits.shape != known.shape:
        raise refusal

    factor = float(inputs[0].norm() / hidden.norm()) if hidden.any() else 1.0
    scale, ceiling = float(logits[0]) / _TINY, float(logits[1])
    squash = Squash(scale, ceiling if ceiling < scale * _HUGE / 2 else None)
    rounding = max(1e-4, 2 * torch.finfo(layer.weight.dtype).eps)
    if not (
        (inputs[0] - factor * hidden).norm() <= rounding * inputs[0].norm()
        and torch.allclose(squash(known), logits, rtol=1e-4, atol=1e-4)
    ):
        raise refusal
    return factor, squash
