"""Timing one of the loops, in a process of its own."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from actors.config import PolicyConfig
from actors.models.flops import peak_rate
from actors.models.placement import default_device, resolve_dtype
from benchmarks.train import loops
from orchestrator.cluster.heap import reuse_memory, use_huge_pages


class Timing(NamedTuple):
    seconds: float
    first_norm: float
    peak_rate: float
    gpu_gib: float


def timed(
    build: Callable[[], loops.Step], config: PolicyConfig, steps: int, trace: Path | None
) -> Timing:
    if not torch.cuda.is_available():
        use_huge_pages()
        reuse_memory()
    step, seconds = build(), []
    first_norm = step()
    for _ in range(steps):
        began = time.perf_counter()
        step()
        wait_for_device()
        seconds.append(time.perf_counter() - began)
    if trace:
        with torch.profiler.profile() as profiler:
            step()
            wait_for_device()
        profiler.export_chrome_trace(str(trace))
        key = f"self_{default_device().type}_time_total"
        print(profiler.key_averages().table(sort_by=key, row_limit=20))
    gib = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else 0
    return Timing(median(seconds), first_norm, peak_rate(resolve_dtype(config.dtype)), gib)


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
