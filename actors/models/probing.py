"""Finding out, by trying, whether a layout keeps a model's sequences apart."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from actors.bridge.transcript import Tokens

logger = logging.getLogger(__name__)

Layout = Literal["separate", "padded", "packed", "shared"]
Observe = Callable[[Layout, Sequence[Tokens]], Tensor]
"""Runs the model, and gives its hidden states, [reads, width]."""

_EXACT = 0.01
_ROUNDED = 0.25
"""Errors, as shares of the spread of the hidden states. A leak is of the order of 1."""


def probe_sequences(vocab_size: int) -> list[Tokens]:
    """Two samples of one prompt and a short stranger, with gaps between the reads."""
    ids = np.random.default_rng(0).integers(4, vocab_size, 16, dtype=np.int32)
    parts = [(ids[:9].copy(), 4), (np.concatenate([ids[:4], ids[13:]]), 4), (ids[9:13].copy(), 2)]
    reads = np.array([0, 2, 4, 5, 7], np.int32)
    return [Tokens(row, prompt, reads[reads < len(row) - 1]) for row, prompt in parts]


@contextmanager
def _one_thread() -> Iterator[None]:
    """On some CPUs, a row's rounding depends on where it lies in a thread's share of the rows."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def choose_layout(
    observe: Observe, candidates: list[Layout], vocab_size: int, rounded: bool
) -> Layout:
    """The first candidate that agrees with padded rows. `rounded`: the model is not in fp32.

    In bf16, two sound kernels can differ by a fifth of the spread, which would hide a small leak.
    So the sequences also run in reverse order: that changes every neighbour, but no kernel.
    """
    sequences = probe_sequences(vocab_size)

    def both_ways(layout: Layout) -> tuple[Tensor, Tensor]:
        states = observe(layout, sequences)
        parts = observe(layout, sequences[::-1]).split([len(s.reads) for s in sequences[::-1]])
        return states, (torch.cat(parts[::-1]) - states).norm(dim=-1).max()

    expected, noise = both_ways("padded")
    spread = (expected - expected.mean(0)).norm(dim=-1).mean()
    sound: list[Layout] = []
    # Every candidate runs, so that ZeRO-3 ranks stay in step whatever each of them finds.
    for layout in candidates:
        try:
            states, drift = both_ways(layout)
        except (AttributeError, TypeError, ValueError) as failure:
            # The model took the attention plan for a tensor, or takes no positions.
            logger.info("The %s layout does not run: %s", layout, failure)
            continue
        errors = (states - expected).norm(dim=-1) / spread
        steady = drift <= _EXACT * spread + 3 * noise
        if errors.max() <= _EXACT or (rounded and steady and errors.mean() <= _ROUNDED):
            sound.append(layout)
    return sound[0] if sound else "padded"
