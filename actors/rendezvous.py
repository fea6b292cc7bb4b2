"""Where the members of a process group find each other."""

import ipaddress
import os
import socket
import tempfile
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch.distributed import Store

Address = str
"""Of a store: "host:port", or a path."""


class World(NamedTuple):
    """A trainer rank's place. The store at `address` is already being served."""

    rank: int = 0
    size: int = 1
    address: Address | None = None


def serve_store(host: str, timeout: float) -> tuple[object, Address]:
    """Serve a key-value store from `host`, for as long as the caller keeps the first result."""
    if ipaddress.ip_address(host).is_loopback:
        # Everyone is on this machine, and torch's TCP store would ask a name server about it.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"

    from torch.distributed import TCPStore

    # Left to itself, torch listens on every interface, and picking a port for it would be a race.
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, f"{host}:{port}"


def open_store(address: Address, timeout: float) -> "Store":
    from torch.distributed import FileStore, TCPStore

    if address.startswith("/"):
        # torch reopens the path even as it destroys the store, and aborts if the server closes it
        # just then. So the store gets a descriptor of its own, which lasts as long as the process.
        store = FileStore(f"/proc/self/fd/{os.open(address, os.O_RDWR)}")
        store.set_timeout(timedelta(seconds=timeout))
        return store
    host, _, port = address.rpartition(":")
    return TCPStore(host, int(port), timeout=timedelta(seconds=timeout))
