"""Standardizing what a new head reads, so that one learning rate suits every backbone.

Adam moves each weight by about the learning rate, so one step moves a head's output by up to that
rate times the L1 norm of its input. That norm differs many times over between backbones.

The statistics are taken once, from a fixed text. So no sample's output depends on another sample
or on a later token, and nothing depends on how a batch is divided.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from actors.types.transcript import Tokens

_TEXT = """\
The ferry left an hour late, and by then the rain had stopped. Nobody on deck seemed to mind.
I bought this kettle in March. It is loud, the lid sticks, and I would not buy it again.
Can you explain why the sky is blue? Sure! Air scatters short wavelengths more than long ones.
"You came back," she said. He put down the suitcase and laughed for the first time in weeks.
The council voted 7 to 2 on Tuesday to repair the bridge, which has been closed since 2019.
def mean(numbers):
    if not numbers:
        raise ValueError("no numbers")
    return sum(numbers) / len(numbers)
Let x be the price of one ticket. Then 3x + 12 = 57, so 3x = 45, and the answer is x = 15.
What a wonderful evening! The soup was perfect, and our waiter knew every wine on the list.
{"name": "search", "arguments": {"query": "trains to Lyon", "limit": 5}}
Sorry, I can't tell from this log what went wrong. Could you send the lines before the error?
Cells store energy as ATP, which they spend on movement, growth and repair. La casa es grande.
"""
_LENGTH = 32
_WIDEST = 1024
"""A critic's features are shrunk to the L1 norm of this many."""


def sample_sequences(tokenizer: Any, context: int) -> list[Tokens]:
    """The text in short pieces. A first token is not read: its state is unlike any other's."""
    ids = tokenizer.encode(_TEXT, add_special_tokens=False, verbose=False)
    if len(set(ids)) < _LENGTH:  # The tokenizer cannot spell it.
        ids = np.random.default_rng(0).integers(len(tokenizer), size=8 * _LENGTH)
    length = min(_LENGTH, context)
    rows = np.resize(np.array(ids, np.int32), (min(len(ids) // length, 16), length))
    return [Tokens(row, 1, np.arange(1, length, dtype=np.int32)) for row in rows]


@dataclass(frozen=True)
class Standardizer:
    """Its tensors are no buffers, because DeepSpeed would round those to the weights' precision."""

    mean: Tensor
    scale: Tensor
    """[width] each, in fp32."""

    @classmethod
    def for_values(cls, states: Tensor) -> Self:
        """From hidden states, [tokens, width]."""
        return cls(states.mean(0), min(1, _WIDEST / states.shape[1]) / _deviation(states))

    @classmethod
    def for_scores(cls, states: Tensor) -> Self:
        """The mean cancels within a pair, and a plain classifier has no bias to hold it."""
        return cls(torch.zeros_like(states[0]), 1 / _deviation(states))

    def __call__(self, states: Tensor) -> Tensor:
        return (states.float() - self.mean) * self.scale


def _deviation(states: Tensor) -> Tensor:
    """With floors, so that a feature that barely moves does not have its rounding amplified."""
    deviation = states.std(0)
    rounding = states.abs().mean(0) * torch.finfo(torch.bfloat16).eps
    return deviation.maximum(deviation.median() / 4).maximum(rounding).clamp(min=1e-6)
