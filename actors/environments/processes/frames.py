"""Objects on a socket, each as its length and its pickle."""

import asyncio
import pickle
import socket
from typing import Any, Literal

Status = Literal["started", "returned", "raised", "ended"]
"""What a process's frames begin with. The first and the last come from its parent."""
_HEADER = 8  # Bytes


def pack(value: Any) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER) + data


def report(connection: socket.socket, status: Status, value: Any) -> None:
    connection.sendall(pack((status, value)))


def receive(connection: socket.socket) -> Any:
    return pickle.loads(_exactly(connection, int.from_bytes(_exactly(connection, _HEADER))))


async def read(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(_HEADER))
    return pickle.loads(await reader.readexactly(size))


def _exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise EOFError
        data += more
    return data
