"""Finding out whether a layout keeps a model's sequences apart."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from actors.types.transcript import Tokens

Layout = Literal["separate", "padded", "packed", "shared"]
Observe = Callable[[Layout, Sequence[Tokens]], Tensor]
"""Runs the model, and gives its hidden states, [reads, width]."""

_EXACT = 0.01
_ROUNDED = 0.25
"""Errors, as shares of the spread of the hidden states. A leak is of the order of 1."""
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


def carried_state(backbone: Any) -> str | None:
    """Why the layers cannot keep a row's sequences apart, if the model says so itself.

    A recurrent state builds up over many tokens, so a short trial could miss it.
    """
    others = set(getattr(backbone.config, "layer_types", None) or ()) - _ATTENTION
    # transformers has no public name for this.
    if others or getattr(backbone, "_is_stateful", False):
        kinds = " and ".join(sorted(others)) or "recurrent"
        return f"its {kinds} layers would carry state from one sequence into the next"
    return None


def longest_packed_row(config: Any) -> float:
    """Attention temperature tuning counts tokens along the row, and acts from `floor_scale` on."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf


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
) -> tuple[Layout, str | None]:
    """The first candidate that agrees with padded rows, and what ruled out the one before it.

    `rounded`: the model is not in fp32. In bf16, two sound kernels can differ by a fifth of the
    spread, which would hide a small leak. So the sequences also run in reverse order: that changes
    every neighbour, but no kernel.
    """
    sequences = probe_sequences(vocab_size)

    def both_ways(layout: Layout) -> tuple[Tensor, Tensor]:
        states = observe(layout, sequences)
        parts = observe(layout, sequences[::-1]).split([len(s.reads) for s in sequences[::-1]])
        return states, (torch.cat(parts[::-1]) - states).norm(dim=-1).max()

    expected, noise = both_ways("padded")
    spread = (expected - expected.mean(0)).norm(dim=-1).mean()
    faults: dict[Layout, str] = {}
    # Every candidate runs, so that ZeRO-3 ranks stay in step whatever each of them finds.
    for layout in candidates:
        try:
            states, drift = both_ways(layout)
        except (AttributeError, TypeError, ValueError) as failure:
            # The model took the attention plan for a tensor, or takes no positions.
            faults[layout] = f"its code does not take a packed row ({failure})"
            continue
        errors = (states - expected).norm(dim=-1) / spread
        steady = drift <= _EXACT * spread + 3 * noise
        if not (errors.max() <= _EXACT or (rounded and steady and errors.mean() <= _ROUNDED)):
            faults[layout] = f"the {layout} layout changed its hidden states in a trial"
    obstacle = None
    for layout in candidates:
        if layout not in faults:
            return layout, obstacle
        obstacle = faults[layout]
    return "padded", obstacle
