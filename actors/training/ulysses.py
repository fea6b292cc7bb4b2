"""Sequence parallelism on DeepSpeed-Ulysses: in attention, ranks trade their tokens for heads.

ZeRO does not have to know. The ranks' gradients add up to the whole one, as in data parallelism.
"""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor

from actors.models.splitting import Attention, SequenceGroup

T = TypeVar("T")


class Ulysses(SequenceGroup):
    """`size` consecutive ranks. All ranks of the trainer must make theirs at the same time."""

    def __init__(self, size: int, timeout: float) -> None:
        self._group, _ = dist.new_subgroups(size, timeout=timedelta(seconds=timeout))
        self.rank, self.size = dist.get_rank(self._group), size

    def pool(self, items: Sequence[T]) -> tuple[Sequence[T], range]:
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, items, self._group)
        start = sum(map(len, parts[: self.rank]))
        return [item for part in parts for item in part], range(start, start + len(items))

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.shape[2] % self.size:
            raise ValueError(f"{self.size} ranks cannot divide {query.shape[2]} heads")
        # A head of keys goes to every rank that has one of its heads of queries.
        if (copies := self.size // math.gcd(self.size, key.shape[2])) > 1:
            key, value = (states.repeat_interleave(copies, 2) for states in (key, value))
        # DeepSpeed's wrapper for transformers would drop the packing, and with it the windows.
        exchange = DistributedAttention(attention, self._group, scatter_idx=2, gather_idx=1)
        output: Tensor = exchange(query, key, value, batch_dim_idx=0)
        return output

    def add_up(self, tensor: Tensor) -> Tensor:
        total: Tensor = _Sum.apply(tensor, self._group)  # type: ignore[no-untyped-call]
        return total


class _Sum(torch.autograd.Function):
    """torch has deprecated its public all-reduce with a gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.forward(ctx, gradient, ctx.group), None
