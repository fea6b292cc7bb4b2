"""The trainer's side of a weight sync."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from actors.config import RolloutConfig
from actors.models.lora import adapters, factors, plain_tensors
from actors.models.naming import describe
from actors.models.placement import default_device
from actors.weight_sync import bucket
from actors.weight_sync.channel import BROKEN, ChannelSender
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed

Gather = Callable[[Sequence[nn.Parameter]], AbstractContextManager[None]]


class WeightSender:
    """Every rank has one and calls `send`, since gathering takes all. Some have channels."""

    def __init__(
        self, model: Any, gathered: Gather, dtype: torch.dtype, config: RolloutConfig
    ) -> None:
        self._gathered = gathered
        self._dtype = dtype
        self._timeout = config.sync_timeout
        self._bucket_bytes = max(int(config.bucket_mb * 2**20), 1)
        self._channels: list[ChannelSender] = []
        self._base = plain_tensors(model)
        self._architecture = describe(model.pretrained)
        self._adapters = {
            adapter.target: (adapter.scale, adapter.transposed) for adapter in adapters(model)
        }
        self._factors = factors(adapters(model))

    def open(self, host: str, broadcast_to: int, on_this_device: int) -> list[ChannelInfo]:
        """Replace the channels: one for each receiver on this device, then one for the rest."""
        self._close()
        for _ in range(on_this_device):
            self._channels.append(ChannelSender(host, 1, self._timeout, self._bucket_bytes))
        if broadcast_to:
            self._channels.append(ChannelSender(host, broadcast_to, self._timeout))
        return [channel.info for channel in self._channels]

    def send(self, version: int, everything: bool) -> int:
        """Returns the bytes sent. A frozen base follows the adapters only with `everything`."""
        everything = everything or any(tensor.requires_grad for tensor in self._base.values())
        outgoing = self._factors | (self._base if everything else {})
        manifest = {"version": version, "names": list(outgoing), "adapters": self._adapters}
        # A rank whose channel breaks must go on gathering, or the other ranks would hang.
        failure = self._put(manifest | {"architecture": self._architecture})
        sent = 0
        for outline in bucket.fill(self._outline(outgoing), self._bucket_bytes):
            values = self._whole(outgoing[name] for name, _ in outline)
            if self._channels:
                label, data = bucket.pack(outline, values, default_device())
                failure = self._put(label, data)
                sent += len(data)
                del data  # Before the next bucket is made.
            else:
                deque(values, maxlen=0)
        if failure := failure or self._put(None):
            raise SyncFailed(f"sending failed: {failure}")
        return sent

    def _put(self, note: Any, data: Tensor | None = None) -> str | None:
        """Returns why that failed, after which there are no channels."""
        try:
            for channel in self._channels:
                channel.tell(note)
                if data is not None:
                    channel.carry(data)
        except BROKEN as error:
            self._close()
            return repr(error)
        return None

    def _close(self) -> None:
        while self._channels:
            self._channels.pop().close()

    def _outline(self, tensors: dict[str, Tensor]) -> Iterator[bucket.Named]:
        """As they travel, on the meta device. A buffer keeps its precision, as in the trainer."""
        for name, tensor in tensors.items():
            dtype = self._dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
            shape = getattr(tensor, "ds_shape", tensor.shape)
            yield name, torch.empty(shape, dtype=dtype, device="meta")

    def _whole(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """Each is gathered only until the next is asked for."""
        for tensor in tensors:
            with self._gathered([tensor] if isinstance(tensor, nn.Parameter) else []):
                yield tensor
