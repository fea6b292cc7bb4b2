"""Asking each node how large its GPUs are, which Ray does not know."""

import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.plan.placement import Node

_PATIENCE = 600.0  # Seconds. Ray may have to build the job's environment first.


def with_gpu_memory(nodes: Sequence[Node]) -> list[Node]:
    """A node that does not tell keeps a size of 0."""
    ask, asked = ray.remote(num_cpus=0, max_retries=0)(_smallest_gpu), {}
    for node in nodes:
        if node.free.get("GPU"):
            there = NodeAffinitySchedulingStrategy(node.id, soft=False)
            asked[node.id] = ask.options(scheduling_strategy=there).remote()
    if asked:
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=_PATIENCE)
    sizes = {}
    for name, answer in asked.items():
        with suppress(ray.exceptions.RayError):
            sizes[name] = ray.get(answer, timeout=1)
    return [replace(node, gpu_memory=sizes.get(node.id, 0)) for node in nodes]


def _smallest_gpu() -> int:
    """In bytes. Importing torch to ask would take seconds."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
        return min(map(int, answer.stdout.split())) * 2**20
    except (OSError, subprocess.SubprocessError, ValueError):
        return 0
