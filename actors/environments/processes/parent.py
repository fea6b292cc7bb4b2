"""The process that imports a user's code once, and forks a child for each socket that it gets."""

import gc
import os
import signal
import socket
import time
from contextlib import suppress

from actors.environments.processes import child, frames
from actors.environments.users.code import Code
from actors.rewards.rules.calls import describe
from actors.rewards.rules.process import how_it_ended

CLOSING = 8.0
"""Seconds in which an interrupted child has to close its environment."""
_REAPING = 0.05  # Seconds


def main(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The thread that started us may block some.
    worker = socket.socket(fileno=descriptor)
    worker.set_inheritable(False)
    try:
        kind, config = frames.receive(worker)
        code = kind(config)
    except BaseException as error:
        frames.report(worker, "raised", describe(error))
        return
    frames.report(worker, "returned", None)
    # While we hold the guard's input too, it spares us, and so the children can close.
    _, (guard,), _, _ = socket.recv_fds(worker, 1, 1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [child.INTERRUPT])
    gc.freeze()  # A collection would write to, and so copy, the pages that the children share.
    parent = _Parent(code, worker, guard)
    try:
        parent.serve()
    finally:
        parent.end_children()
    os._exit(0)  # The user's threads may never end.


class _Parent:
    def __init__(self, code: Code, worker: socket.socket, guard: int) -> None:
        self._code = code
        self._worker = worker
        self._guard = guard
        self._children: dict[int, socket.socket] = {}

    def serve(self) -> None:
        """Until the worker is gone."""
        self._worker.settimeout(_REAPING)
        while True:
            with suppress(TimeoutError):
                if not (descriptors := socket.recv_fds(self._worker, 1, 1)[1]):
                    return
                self._fork(socket.socket(fileno=descriptors[0]))
            self._reap()

    def end_children(self) -> None:
        for pid in self._children:
            os.kill(pid, child.INTERRUPT)
        deadline = time.monotonic() + CLOSING
        while self._children and time.monotonic() < deadline:
            time.sleep(_REAPING / 5)
            self._reap()
        for pid in self._children:
            kill_group(pid)

    def _fork(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        connection.setblocking(True)  # The user's code may have set a default timeout.
        try:
            pid = os.fork()
        except OSError as error:
            _say_last(connection, f"could not start ({error}). Lower environment.concurrency")
            return
        if pid == 0:
            os.close(self._guard)
            for inherited in (self._worker, *self._children.values()):
                inherited.close()
            child.serve(connection, self._code)
        self._children[pid] = connection
        with suppress(OSError):
            os.setpgid(pid, pid)  # It gets no call before the next line.
            frames.report(connection, "started", pid)

    def _reap(self) -> None:
        while self._children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if connection := self._children.pop(pid, None):
                kill_group(pid)
                _say_last(connection, how_it_ended(os.waitstatus_to_exitcode(status)))


def _say_last(connection: socket.socket, story: str) -> None:
    with connection, suppress(OSError):
        connection.setblocking(False)
        frames.report(connection, "ended", story)


def kill_group(leader: int) -> None:
    """End a process and everything that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
