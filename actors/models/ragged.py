"""Between one array for each sample and one flat tensor for a micro-batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actors.types.transcript import Floats, Ints, Tokens


def upload(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A plain copy to a GPU would wait for all the work that is queued there."""
    tensor = torch.as_tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def flat(arrays: Iterable[Floats | None], like: Tensor) -> Tensor:
    return upload(np.concatenate(list(arrays)), like.device)


def spread(numbers: Sequence[float], lengths: Sequence[int], like: Tensor) -> Tensor:
    """Each number, as many times as its sample is long."""
    return flat([np.repeat(np.array(numbers, np.float32), lengths)], like)


def turn_order(examples: Sequence[Sequence[Tokens]]) -> Ints | None:
    """[reads] The indices that put each example's outputs in turn order. None: they are so.

    Where an episode's branches take turns, its sequences do not follow one another.
    """
    runs = [
        (index, stretch.turn, stretch.reads)
        for index, example in enumerate(examples)
        for tokens in example
        for stretch in tokens.stretches
    ]
    if runs == sorted(runs):
        return None
    owners, turns, reads = np.array(runs).T
    order: Ints = np.lexsort((turns.repeat(reads), owners.repeat(reads))).astype(np.int32)
    return order


def by_episode(
    infer: Callable[[Sequence[Tokens]], list[Floats]], episodes: Sequence[Sequence[Tokens]]
) -> list[Floats]:
    """What `infer` gives for each sequence, as one array for each episode, in turn order."""
    outputs = iter(infer([tokens for episode in episodes for tokens in episode]))
    joined = [np.concatenate(list(islice(outputs, len(episode)))) for episode in episodes]
    orders = (turn_order([episode]) for episode in episodes)
    return [
        each if order is None else each[order] for each, order in zip(joined, orders, strict=True)
    ]


class Outputs:
    """What micro-batches gave. It stays on the device, so that none waits for the one before."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._lengths: dict[int, int] = {}

    def add(self, indices: Sequence[int], lengths: Sequence[int], output: Tensor) -> None:
        """`output` holds `lengths` numbers for each of the samples at `indices`, in turn."""
        self._tensors.append(output.detach())
        self._lengths.update(zip(indices, lengths, strict=True))

    def fetch(self) -> list[Floats]:
        """By index. This waits for the device."""
        if not self._tensors:
            return []
        numbers = torch.cat(self._tensors).float().cpu().numpy()
        parts = np.split(numbers, np.cumsum(list(self._lengths.values()))[:-1])
        found = dict(zip(self._lengths, parts, strict=True))
        return [found[index] for index in range(len(found))]
