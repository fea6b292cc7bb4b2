"""The trainer's side of a weight sync."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from actors.config import RolloutConfig
from actors.models.lora import adapters, plain_tensors
from actors.models.placement import default_device
from actors.rendezvous import serve_store
from actors.weights import bucket
from actors.weights.channel import Channel, share
from actors.weights.plug import Plug, SyncFailed

Gather = Callable[[Sequence[nn.Parameter]], AbstractContextManager[None]]


class Sender:
    """Every rank has one and calls `send`, since gathering takes all. Some have channels."""

    def __init__(
        self, model: Any, gathered: Gather, dtype: torch.dtype, config: RolloutConfig
    ) -> None:
        self._gathered = gathered
        self._dtype = dtype
        self._timeout = config.sync_timeout
        self._bucket_bytes = max(int(config.bucket_mb * 2**20), 1)
        self._channels: list[Channel] = []
        self._base = plain_tensors(model)
        self._adapters = {
            adapter.target: (adapter.scale, adapter.transposed) for adapter in adapters(model)
        }
        self._factors = {
            f"{adapter.target}/{name}": factor
            for adapter in adapters(model)
            for name, factor in (("a", adapter.a), ("b", adapter.b))
        }

    def open(self, host: str, broadcast_to: int, on_this_device: int) -> list[Plug]:
        """Replace the channels: one for each receiver on this device, then one for the rest."""
        self._channels = []
        plugs = []
        for shared in [True] * on_this_device + [False] * (broadcast_to > 0):
            store, address = serve_store(host, self._timeout)
            window = None
            plug = Plug(address, broadcast_to, self._timeout)
            if shared:
                window = torch.empty(self._bucket_bytes, dtype=torch.uint8, device=default_device())
                plug = Plug(address, 1, self._timeout, share(window))
            self._channels.append(Channel(store, plug, 0, window))
            plugs.append(plug)
        return plugs

    def send(self, version: int, everything: bool) -> int:
        """Send the tensors that train, or `everything` for a new engine. Returns the bytes sent."""
        parameters = self._factors | {
            name: p for name, p in self._base.items() if everything or p.requires_grad
        }
        failures: list[Exception] = []

        def on_channels(act: Callable[[Channel], None]) -> None:
            # A rank whose channel broke must go on gathering, or the other ranks would hang.
            try:
                for channel in self._channels:
                    act(channel)
            except RuntimeError as error:
                failures.append(error)
                self._channels = []  # Closing them wakes the receivers that still wait.

        manifest = {"version": version, "names": list(parameters), "adapters": self._adapters}
        on_channels(lambda channel: channel.tell(manifest))
        sent = 0
        for tensors in bucket.fill(self._whole(parameters), self._bucket_bytes):
            if self._channels:
                label, data = bucket.pack(tensors)
                on_channels(lambda channel: channel.tell(label))  # noqa: B023
                on_channels(lambda channel: channel.carry(data))  # noqa: B023
                sent += len(data)
        on_channels(lambda channel: channel.tell(None))
        if failures:
            raise SyncFailed(f"sending failed: {failures.pop().with_traceback(None)}")
        return sent

    def _whole(self, parameters: dict[str, nn.Parameter]) -> Iterator[bucket.Named]:
        for name, parameter in parameters.items():
            with self._gathered([parameter]):
                # A gathered weight is freed on leaving the block, so it has to be copied out.
                sharded = hasattr(parameter, "ds_id")
                tensor = parameter.detach().to(default_device(), self._dtype, copy=sharded)
            yield name, tensor
