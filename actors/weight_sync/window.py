"""Memory that two processes on one device both map: CUDA IPC on a GPU.

torch offers this only through its own pickler, which would carry the device's index across,
though the two processes know the GPU by different ones. So this uses the calls beneath it.
"""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from actors.models.placement import default_device

_OWN: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()
"""By handle. CUDA refuses to open a handle in the process that made it."""


def allocate(size: int) -> Tensor:
    with fixed_segments():
        return torch.empty(size, dtype=torch.uint8, device=default_device())


@contextmanager
def fixed_segments() -> Iterator[None]:
    """To share one of the allocator's expandable segments takes a call that containers deny."""
    settings = torch._C._accelerator_getAllocatorSettings()
    # All of them are written back, since torch resets whichever it is not told.
    fixed, changed = re.subn(r"(expandable_segments\s*:\s*)True", r"\1False", settings)
    if changed:
        torch._C._accelerator_setAllocatorSettings(fixed)
    try:
        yield
    finally:
        if changed:
            torch._C._accelerator_setAllocatorSettings(settings)


def share(window: Tensor) -> bytes:
    storage = window.untyped_storage()
    handle = storage._share_cuda_()[1:] if window.is_cuda else storage._share_filename_cpu_()
    _OWN[pickled := pickle.dumps(handle)] = window
    return pickled


def attach(handle: bytes) -> Tensor:
    if (own := _OWN.get(handle)) is not None:
        return own
    device = default_device()
    if device.type == "cuda":
        storage = torch.UntypedStorage._new_shared_cuda(device.index, *pickle.loads(handle))
    else:
        storage = torch.UntypedStorage._new_shared_filename_cpu(*pickle.loads(handle))
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source)
    if target.is_cuda:
        torch.cuda.synchronize()  # The other process shares the memory, but not the stream.
