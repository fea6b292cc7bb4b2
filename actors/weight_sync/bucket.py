"""Tensors laid end to end in one buffer, with a note that describes and checksums it."""

from collections.abc import Iterable, Iterator
from typing import TypedDict

import torch
from torch import Tensor

from actors.progress import report_progress
from actors.weight_sync.channel_info import SyncFailed

Named = tuple[str, Tensor]
_BLOCK = 512  # Bytes. Each tensor starts on a block, so that it can be viewed as any dtype.


class Label(TypedDict):
    tensors: list[tuple[str, str, list[int]]]
    """Name, dtype and shape."""
    size: int
    checksum: int


def fill(tensors: Iterable[Named], limit: int) -> Iterator[list[Named]]:
    """Group tensors into buckets of at most `limit` bytes. A larger tensor goes alone."""
    bucket: list[Named] = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            report_progress()
            bucket, size = [], 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    if bucket:
        yield bucket


def pack(
    outline: list[Named], values: Iterable[Tensor], device: torch.device
) -> tuple[Label, Tensor]:
    """`outline` gives each value's name, shape and dtype. A value need only last until the next."""
    tensors = [(name, str(t.dtype).removeprefix("torch."), list(t.shape)) for name, t in outline]
    size = sum(tensor.nbytes + -tensor.nbytes % _BLOCK for _, tensor in outline)
    data = torch.zeros(size, dtype=torch.uint8, device=device)
    for (_, place), value in zip(_views(tensors, data), values, strict=True):
        place.copy_(value.detach())
    return Label(tensors=tensors, size=size, checksum=_checksum(data)), data


def unpack(label: Label, data: Tensor) -> list[Named]:
    if _checksum(data) != label["checksum"]:
        raise SyncFailed(f"the bucket that holds {label['tensors'][0][0]} failed its checksum")
    report_progress()
    return _views(label["tensors"], data)


def _views(tensors: list[tuple[str, str, list[int]]], data: Tensor) -> list[Named]:
    bucket, start = [], 0
    for name, dtype_name, shape in tensors:
        dtype = getattr(torch, dtype_name)
        size = torch.Size(shape).numel() * dtype.itemsize
        bucket.append((name, data[start : start + size].view(dtype).view(shape)))
        start += size + -size % _BLOCK
    return bucket


def _checksum(data: Tensor) -> int:
    """Block sums, weighted by position, modulo 2**64. It runs where the data is, in one pass."""
    sums = data.view(torch.int64).view(-1, _BLOCK // 8).sum(1)
    return int((sums * torch.arange(1, 2 * len(sums), 2, device=data.device)).sum())
