"""Sparing a worker that computes on the CPU its page faults, and its neighbours its peak memory.

By default each large tensor is mapped afresh from the kernel and given back, which took half of
the time of a small model's update. So freed memory stays in the process until a call ends.
"""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_libc = ctypes.CDLL(None)


def use_huge_pages() -> None:
    """Call it before torch is imported."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # One fault for 2 MiB of a tensor, not 512.


def reuse_memory() -> None:
    """Call it once the role has loaded. What loading frees would only add to the peak."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_memory() -> None:
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
