"""Joining the ranks of one trainer into a process group."""

import os
from datetime import timedelta

import torch.distributed as dist

from actors.models.placement import default_device
from actors.rendezvous import World, open_store


def join(world: World, timeout: float) -> None:
    # Each worker sees only its own GPU, so it is local rank 0 wherever it runs.
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_RANK="0")
    if dist.is_initialized():  # By another trainer or by vLLM, when roles share a process.
        return
    local = dist.HashStore
    store = open_store(world.address, timeout) if world.address else local()
    dist.init_process_group(
        "nccl" if default_device().type == "cuda" else "gloo",
        store=store,
        rank=world.rank,
        world_size=world.size,
        timeout=timedelta(seconds=timeout),
    )
