"""LongRoPE and dynamic RoPE, whose frequencies depend on the length of the sequence.

transformers takes that length from the longest sequence of the batch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def by_sequence(backbone: nn.Module, lengths: Tensor) -> Iterator[None]:
    """Rotate each token as in its sequence alone. [rows, tokens] The length of that sequence."""
    with ExitStack() as hooks:
        for module in backbone.modules():
            if hasattr(module, "rope_type"):
                hook = partial(_rotate, lengths)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def _rotate(
    lengths: Tensor, rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> Any:
    """The rotary embedding's output again: [rows, tokens, width], or a tuple of those."""
    states, *rest = args
    options = dict(kwargs)
    positions = options.pop("position_ids") if "position_ids" in options else rest.pop(0)

    def rotations(at: Tensor) -> tuple[Tensor, ...]:
        # Multimodal RoPE has a leading axis, along which the positions of text are equal.
        found = rotary.forward(states, at.expand(*positions.shape[:-2], 1, -1), *rest, **options)
        return found if isinstance(found, tuple) else (found,)

    # Dynamic RoPE keeps the frequencies of the longest sequence so far, until it sees a short one.
    forget = partial(rotations, positions.new_zeros(1))
    lengths = lengths.to(positions.device)
    own = positions.reshape(-1, *positions.shape[-2:])[0].expand_as(lengths)
    parts = [part.new_empty(*lengths.shape, *part.shape[2:]) for part in forget()]
    for length in lengths.unique().tolist():
        chosen = lengths == length
        at = torch.cat([own[chosen].clamp(max=length - 1), own.new_tensor([length - 1])])
        for part, found in zip(parts, rotations(at), strict=True):
            part[chosen] = found[0, :-1]
        forget()
    return tuple(parts) if isinstance(output, tuple) else parts[0]
