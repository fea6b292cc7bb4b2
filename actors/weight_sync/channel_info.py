"""What the driver knows of a weight sync. It needs no torch."""

from dataclasses import dataclass

from actors.rendezvous import Address


@dataclass(frozen=True)
class ChannelInfo:
    """Everything that a receiver needs to join a channel."""

    host: str
    port: int
    password: str
    store: Address
    receivers: int
    timeout: float
    window: bytes | None = None
    """A handle to the sender's memory, for a single receiver on the sender's own device."""


class SyncFailed(Exception):
    """The weights did not arrive whole. The worker is sound, and can try on a new channel."""
