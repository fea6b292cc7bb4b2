"""Between one array for each sample and one flat tensor for a micro-batch."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from actors.types.transcript import Floats


def flat(arrays: Iterable[Floats | None], like: Tensor) -> Tensor:
    return torch.from_numpy(np.concatenate(list(arrays))).to(like.device)


def spread(numbers: Sequence[float], lengths: Sequence[int], like: Tensor) -> Tensor:
    """Each number, as many times as its sample is long."""
    return flat([np.repeat(np.array(numbers, np.float32), lengths)], like)


def split(tensor: Tensor, lengths: Sequence[int]) -> list[Floats]:
    return np.split(tensor.detach().float().cpu().numpy(), np.cumsum(lengths)[:-1])
