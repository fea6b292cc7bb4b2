"""An engine's side of a weight sync."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from actors.models import naming
from actors.models.placement import default_device
from actors.weight_sync import bucket
from actors.weight_sync.channel import BROKEN, ChannelReceiver
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed


class WeightReceiver:
    """Turns the stream into a plain model's tensors.

    Adapters are merged here, always onto an untouched copy of the base in host memory. So a LoRA
    sync carries the adapters alone, and rounding does not build up from one to the next.
    """

    def __init__(self) -> None:
        self._channel: ChannelReceiver | None = None
        self._base: dict[str, Tensor] = {}

    def connect(self, info: ChannelInfo, member: int) -> None:
        self.close()
        try:
            self._channel = ChannelReceiver(info, member)
        except BROKEN as error:
            raise SyncFailed(f"connecting failed: {error!r}") from None

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def tensors(self, version: int, as_saved: bool = False) -> Iterator[bucket.Named]:
        """All tensors of that version, as transformers holds them, or as it would save them.

        Raises SyncFailed unless each arrived intact.
        """
        try:
            if self._channel is None:
                raise SyncFailed("no channel to the trainer is open")
            manifest = self._channel.hear()
            if manifest["version"] != version:
                raise SyncFailed(f"expected version {version}, but {manifest['version']} came")
            tensors = self._merged(self._channel, manifest)
            yield from naming.as_saved(tensors, manifest["architecture"]) if as_saved else tensors
        except (*BROKEN, SyncFailed) as error:
            self.close()
            raise SyncFailed(f"receiving failed: {error}") from None

    def _merged(self, channel: ChannelReceiver, manifest: dict[str, Any]) -> Iterator[bucket.Named]:
        adapters, device = manifest["adapters"], default_device()
        factors: dict[str, Tensor] = {}
        missing = set(manifest["names"])

        def merge(name: str, base: Tensor) -> Tensor:
            scale, transposed = adapters[name]
            delta = factors[f"{name}/b"].float() @ factors[f"{name}/a"].float() * scale
            merged: Tensor = base.to(delta.device) + (delta.T if transposed else delta)
            return merged.to(base.dtype)

        for name, tensor in self._arrivals(channel):
            missing.discard(name)
            if name.rpartition("/")[0] in adapters:
                factors[name] = tensor
            elif adapters:
                self._base[name] = tensor.to("cpu", copy=True)
            else:
                yield name, tensor
        if missing:
            raise SyncFailed(f"{len(missing)} tensors never came, such as {min(missing)}")
        # An engine is overwritten whole, and some of vLLM's loaders change what they are handed.
        for name, base in self._base.items():
            yield name, merge(name, base) if name in adapters else base.to(device, copy=True)

    @staticmethod
    def _arrivals(channel: ChannelReceiver) -> Iterator[bucket.Named]:
        while label := channel.hear():
            yield from bucket.unpack(label, channel.fetch(label["size"]))
