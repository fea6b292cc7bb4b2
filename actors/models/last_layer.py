"""Skipping the last feed-forward block at tokens that nobody reads.

No attention follows that block, so its output at one token reaches no other. The probe checks this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from actors.models.ragged import upload
from actors.types.transcript import Ints


@contextmanager
def only_at(backbone: Any, reads: Ints) -> Iterator[None]:
    """Within this block, a packed row's final hidden states are right only at `reads`."""
    block = _last_feed_forward(backbone)
    if block is None:
        yield
        return
    # Routers cannot take an empty input, so the first token always goes through.
    rows = np.union1d([0], reads)
    whole: list[torch.Size] = []

    def select(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(inputs) != 1 or inputs[0].ndim != 3:
            return inputs
        whole.append(inputs[0].shape)
        return (inputs[0].index_select(1, upload(rows, inputs[0].device, torch.long)),)

    def spread(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if not whole:
            return output
        states = output[0] if isinstance(output, tuple) else output
        at = upload(rows, states.device, torch.long)
        states = states.new_zeros(whole.pop()).index_copy_(1, at, states)
        return (states, *output[1:]) if isinstance(output, tuple) else states

    with block.register_forward_pre_hook(select), block.register_forward_hook(spread):
        yield


def _last_feed_forward(backbone: Any) -> nn.Module | None:
    # A checkpointed layer runs again in the backward pass, when the hooks are gone.
    if backbone.is_gradient_checkpointing:
        return None
    depth = getattr(backbone.config, "num_hidden_layers", None)
    for layers in backbone.modules():
        if isinstance(layers, nn.ModuleList) and len(layers) == depth:
            return getattr(layers[-1], "mlp", None)
    return None
