"""Sparing a worker that computes on the CPU its page faults.

By default each large tensor is mapped afresh from the kernel and given back, which took half of
the time of a small model's update.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def reuse_memory() -> None:
    """Call it before torch is imported. The process then keeps its peak memory."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
