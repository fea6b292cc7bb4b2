"""The memory of a running command."""

import contextlib
import time
from collections.abc import Iterable
from subprocess import Popen

import psutil


def resident(pids: Iterable[int]) -> float:
    """GiB. Pages that processes share are counted for each of them."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += psutil.Process(pid).memory_info().rss
    return total / 2**30


def peak_memory(process: Popen[bytes]) -> float:
    """Wait for the command, and return the most GiB that it and its descendants held at once."""
    peak, root = 0.0, psutil.Process(process.pid)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, resident(p.pid for p in [root, *root.children(recursive=True)]))
        time.sleep(0.5)
    return peak
