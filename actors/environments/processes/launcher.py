"""The worker's hold on the parent of the processes."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

from actors.environments.config import EnvironmentConfig
from actors.environments.failures import Failure
from actors.environments.processes import frames, parent
from actors.environments.users.code import Code
from actors.rewards.rules.process import GUARD, LOAD_SECONDS, how_it_ended

_PARENT = (
    "import sys; descriptor, *sys.path = sys.argv[1:]; del sys.argv[1:];"
    "from actors.environments.processes.parent import main; main(int(descriptor))"
)


class Launcher:
    def __init__(self, code: type[Code], config: EnvironmentConfig) -> None:
        """Blocks until the user's code is imported."""
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD], stdin=subprocess.PIPE, process_group=0
        )
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._parent = subprocess.Popen(
                [sys.executable, "-u", "-c", _PARENT, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our own output may be data.
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
                env=_variables(),
            )
        if problem := self._load(code, config):
            self._parent.kill()
            self.stop()
            raise Failure(problem)
        assert self._guard.stdin
        socket.send_fds(self._socket, [b"g"], [self._guard.stdin.fileno()])

    @property
    def alive(self) -> bool:
        return self._parent.poll() is None

    def fork(self) -> socket.socket:
        """A connection to a new process."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # Then the connection is found closed.
            socket.send_fds(self._socket, [b"f"], [theirs.fileno()])
        return ours

    def stop(self) -> None:
        """Blocks while the processes close their environments."""
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._parent.wait(parent.CLOSING + 1)
        self._parent.kill()
        self._parent.wait()
        self._guard.communicate()

    def _load(self, code: type[Code], config: EnvironmentConfig) -> str | None:
        self._socket.settimeout(LOAD_SECONDS)
        try:
            self._socket.sendall(frames.pack((code, config)))
            problem: str | None = frames.receive(self._socket)[1]
        except TimeoutError:
            return f"importing it took over {LOAD_SECONDS:g} s"
        except (EOFError, ConnectionError):
            self._parent.kill()
            return f"its process {how_it_ended(self._parent.wait())}"
        return problem


def _variables() -> dict[str, str]:
    # A set's order must not depend on the worker, and OpenMP's threads do not survive a fork.
    defaults = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    # An agent's requests must not leave this machine through a proxy.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = exempt if exempt == "*" else ",".join(filter(None, [exempt, "127.0.0.1"]))
    return {**defaults, **os.environ, "no_proxy": hosts, "NO_PROXY": hosts}
