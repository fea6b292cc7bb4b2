"""Where the members of a process group find each other."""

import socket
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch.distributed import TCPStore


class Address(NamedTuple):
    host: str
    port: int


class World(NamedTuple):
    """A trainer rank's place. The store at `address` is already being served."""

    rank: int = 0
    size: int = 1
    address: Address | None = None


def serve_store(host: str, timeout: float) -> tuple["TCPStore", Address]:
    """Serve a key-value store on a free port of `host`, for as long as the caller keeps it.

    Left to itself, torch listens on every interface, and picking a port for it would be a race.
    """
    from torch.distributed import TCPStore

    listener = socket.create_server((host, 0))
    address = Address(host, listener.getsockname()[1])
    store = TCPStore(
        *address,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, address


def open_store(address: Address, timeout: float) -> "TCPStore":
    from torch.distributed import TCPStore

    return TCPStore(*address, timeout=timedelta(seconds=timeout))
