"""A one-way line from a trainer rank to engines: small notes by a store, bytes by a transport.

The transport is a collective broadcast, on NCCL between GPUs and on gloo between CPUs. NCCL
refuses two members on one GPU, so there the bytes pass through memory that both have mapped.
"""

import json
import pickle
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from actors.models.placement import default_device
from actors.weights.plug import Plug


class Channel:
    """One member's end. Member 0 sends, and every operation has a time-out."""

    def __init__(self, store: dist.Store, plug: Plug, member: int, window: Tensor | None) -> None:
        self._store = store
        self._plug = plug
        self._member = member
        self._window = window
        self._notes = 0

    def tell(self, note: Any) -> None:
        self._store.set(self._next_key(), json.dumps(note))

    def hear(self) -> Any:
        key = self._next_key()
        note = json.loads(self._store.get(key))
        # The last to read a note removes it, or the store would grow with every step.
        if self._store.add(f"{key}/read", 1) == self._plug.receivers:
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/read")
        return note

    def carry(self, data: Tensor) -> None:
        """Fill each receiver's `data` with the sender's. It is flat, and of bytes."""
        if self._window is None:
            self._group.broadcast(data, 0).wait(timedelta(seconds=self._plug.timeout))
            return
        for chunk in data.split(len(self._window)):
            window = self._window[: len(chunk)]
            if self._member == 0:
                _copy(window, chunk)
                self.tell("filled")
                self._store.wait(["emptied"])
                self._store.delete_key("emptied")
            else:
                self.hear()
                _copy(chunk, window)
                self._store.set("emptied", "")

    def _next_key(self) -> str:
        self._notes += 1
        return f"note/{self._notes}"

    @cached_property
    def _group(self) -> Any:
        """Built by hand, because trainer and engine each have a default group of their own."""
        store, size = dist.PrefixStore("group", self._store), self._plug.receivers + 1
        if default_device().type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timedelta(seconds=self._plug.timeout)
            return dist.ProcessGroupNCCL(store, self._member, size, options)
        timeout = timedelta(seconds=self._plug.timeout)
        return dist.ProcessGroupGloo(store, self._member, size, timeout)


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source)
    if target.is_cuda:
        torch.cuda.synchronize()  # The other process shares the memory, but not the stream.


def share(window: Tensor) -> bytes:
    """A handle by which another process on this device maps the tensor: CUDA IPC on a GPU."""
    storage = window.untyped_storage()
    handle = storage._share_cuda_()[1:] if window.is_cuda else storage._share_filename_cpu_()
    return pickle.dumps(handle)


def attach(handle: bytes) -> Tensor:
    device = default_device()
    if device.type == "cuda":
        # The sender knows this GPU by another index, so the handle leaves it out.
        index = torch.cuda.current_device()
        storage = torch.UntypedStorage._new_shared_cuda(index, *pickle.loads(handle))
    else:
        storage = torch.UntypedStorage._new_shared_filename_cpu(*pickle.loads(handle))
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
