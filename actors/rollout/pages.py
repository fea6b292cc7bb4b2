"""Giving back the host memory of tensors whose contents no longer matter."""

import ctypes
import mmap
from collections.abc import Iterable

from torch import Tensor


def discard(tensors: Iterable[Tensor]) -> None:
    """Of those on the CPU. They stay usable: a page reads as zeros, and is free until written."""
    for storage in (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu):
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            whole_pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*whole_pages, mmap.MADV_DONTNEED)
