"""An engine's side of a weight sync."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from actors.models import naming
from actors.models.lora import Adapter
from actors.weight_sync import bucket
from actors.weight_sync.channel import BROKEN, ChannelReceiver
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed


@dataclass(frozen=True)
class Weights:
    """One version of the policy."""

    adapters: dict[str, Adapter]
    """By target."""
    base: Iterator[bucket.Named] | None
    """As transformers holds it, and only as it arrives. None: the engine's own is still right."""
    architecture: str | None

    def as_saved(self, merge: bool) -> Iterator[bucket.Named]:
        """The base as a checkpoint would hold it, with or without the adapters merged in."""
        adapters = self.adapters if merge else {}
        tensors = (
            (name, adapters[name].merged(tensor) if name in adapters else tensor)
            for name, tensor in self.base or ()
        )
        return naming.as_saved(tensors, self.architecture)


class WeightReceiver:
    """It keeps no weights: the base passes through in buckets."""

    def __init__(self) -> None:
        self._channel: ChannelReceiver | None = None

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

    def receive(self, version: int, needs_base: bool) -> Weights:
        """This, or reading the base, raises SyncFailed unless each tensor arrived intact."""
        with self._closing_on_failure():
            if self._channel is None:
                raise SyncFailed("no channel to the trainer is open")
            manifest = self._channel.hear()
            if manifest["version"] != version:
                raise SyncFailed(f"expected version {version}, but {manifest['version']} came")
            count = 2 * len(manifest["adapters"])
            has_base = len(manifest["names"]) > count
            if needs_base and not has_base:
                raise SyncFailed("only the adapters came, and this engine needs the base too")
        arrivals = self._arrivals(self._channel, manifest["names"])
        factors = dict(islice(arrivals, count) if has_base else arrivals)
        adapters = {
            target: Adapter(target, factors[f"{target}/a"], factors[f"{target}/b"], *settings)
            for target, settings in manifest["adapters"].items()
        }
        return Weights(adapters, arrivals if has_base else None, manifest["architecture"])

    def _arrivals(self, channel: ChannelReceiver, names: list[str]) -> Iterator[bucket.Named]:
        missing = set(names)
        with self._closing_on_failure():
            while label := channel.hear():
                for name, tensor in bucket.unpack(label, channel.fetch(label["size"])):
                    missing.discard(name)
                    yield name, tensor
            if missing:
                raise SyncFailed(f"{len(missing)} tensors never came, such as {min(missing)}")

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (*BROKEN, SyncFailed) as error:
            self.close()
            raise SyncFailed(f"receiving failed: {error}") from None
