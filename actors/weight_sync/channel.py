"""A one-way line from a trainer rank to engines. Every operation has a time-out.

Notes go by plain sockets, which also tell at once when the other side has died. Bytes go by a
collective broadcast: NCCL between GPUs, and gloo between CPUs. NCCL refuses two members on one
GPU, so there the bytes pass through a window of memory that both processes have mapped.
"""

import json
import secrets
import select
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from actors.environ import temporarily
from actors.models.placement import default_device
from actors.rendezvous import open_store, serve_store
from actors.weight_sync.channel_info import ChannelInfo
from actors.weight_sync.window import allocate, attach, copy, share

BROKEN = (RuntimeError, OSError)
"""What a channel raises when a member is gone or late."""
_GLANCE = 1e-4  # Seconds


class ChannelSender:
    """The sender's end."""

    def __init__(self, host: str, receivers: int, timeout: float, window_bytes: int = 0) -> None:
        self._listener = socket.create_server((host, 0), backlog=receivers + 8)
        self._listener.settimeout(timeout)
        self._store, address = serve_store(host, timeout)
        self._lines: list[_Line] = []
        self._group: Any = None
        self._window = handle = None
        if window_bytes:
            self._window = allocate(window_bytes)
            handle = share(self._window)
        port = self._listener.getsockname()[1]
        self.info = ChannelInfo(
            host, port, secrets.token_hex(16), address, receivers, timeout, handle
        )

    def tell(self, note: Any) -> None:
        while len(self._lines) < self.info.receivers:
            line = _Line(self._listener.accept()[0], self.info.timeout)
            if line.greets(self.info.password):
                self._lines.append(line)
        for line in self._lines:
            line.say(note)

    def carry(self, data: Tensor) -> None:
        """Send a flat tensor of bytes, whose size a note has announced."""
        if self._window is None:
            # A collective waits out its time for a member that is gone, so each reports first.
            for line in self._lines:
                line.hear()
            self._group = self._group or _join(self.info, 0)
            _broadcast(self._group, data, self._lines, self.info.timeout)
            return
        for chunk in data.split(len(self._window)):
            copy(self._window[: len(chunk)], chunk)
            self._lines[0].say("filled")
            self._lines[0].hear()

    def close(self) -> None:
        """Wakes the receivers that are still waiting."""
        self._listener.close()
        for line in self._lines:
            line.close()
        _leave(self._group)
        self._group = None


class ChannelReceiver:
    """The end of the receiver that is `member`, from 1."""

    def __init__(self, info: ChannelInfo, member: int) -> None:
        self._info = info
        self._member = member
        self._window = attach(info.window) if info.window else None
        self._group: Any = None
        self._line = _Line(socket.create_connection((info.host, info.port), 30), info.timeout)
        self._line.say(info.password)

    def hear(self) -> Any:
        return self._line.hear()

    def fetch(self, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device=default_device())
        if self._window is None:
            self._line.say("ready")
            self._group = self._group or _join(self._info, self._member)
            _broadcast(self._group, data, [self._line], self._info.timeout)
            return data
        for chunk in data.split(len(self._window)):
            self._line.hear()
            copy(chunk, self._window[: len(chunk)])
            self._line.say("emptied")
        return data

    def close(self) -> None:
        self._line.close()
        _leave(self._group)
        self._group = None


class _Line:
    """JSON, one value on each line."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._reader = connection.makefile("rb")

    def say(self, note: Any) -> None:
        self._connection.sendall(json.dumps(note).encode() + b"\n")

    def hear(self) -> Any:
        if not (line := self._reader.readline()).endswith(b"\n"):
            raise ConnectionError("the other side has gone")
        return json.loads(line)

    def hung_up(self) -> bool:
        watch = select.poll()
        watch.register(self._connection, select.POLLRDHUP)  # It tells even behind unread notes.
        return bool(watch.poll(0))

    def greets(self, password: str) -> bool:
        expected = json.dumps(password).encode() + b"\n"
        return secrets.compare_digest(self._reader.readline(len(expected)), expected)

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


def _join(info: ChannelInfo, member: int) -> Any:
    """Built by hand, because trainer and engine each have a default group of their own."""
    store, size = open_store(info.store, info.timeout), info.receivers + 1
    timeout = timedelta(seconds=info.timeout)
    if default_device().type == "cpu":
        return dist.ProcessGroupGloo(store, member, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # A group reads this as it is made. By default it would end the process when a peer dies.
    with temporarily(TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
        return dist.ProcessGroupNCCL(store, member, size, options)


def _broadcast(group: Any, data: Tensor, lines: Sequence[_Line], timeout: float) -> None:
    """NCCL would wait out its time for a member that dies meanwhile. That one's line tells."""
    work, deadline = group.broadcast(data, 0), time.monotonic() + timeout
    while not work.is_completed():
        if any(line.hung_up() for line in lines):
            raise ConnectionError("the other side has gone")
        if time.monotonic() > deadline:
            raise TimeoutError(f"a bucket took over {timeout:g} s (rollout.sync_timeout)")
        time.sleep(_GLANCE)
    work.wait()  # It raises if the work ended in an error.


def _leave(group: Any) -> None:
    if group is not None and default_device().type == "cuda":
        group.abort()  # An orderly shutdown would wait for members that may be dead.
