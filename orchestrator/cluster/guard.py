"""A process that outlives the driver, to end the embedded cluster and remove its folders.

It runs this file as a script, so that it imports nothing else of Parley's.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

_MARK = "PARLEY_CLUSTER"
_DYING = 10.0  # Seconds to wait for a killed process, which may be stuck in the kernel.


class Guard:
    def __init__(self) -> None:
        # Ray's sockets go here, and their paths have to be short.
        self.folder = tempfile.mkdtemp(prefix="parley-", dir="/tmp")
        scratch = tempfile.mkdtemp(prefix="parley-")
        self.environment = {
            _MARK: self.folder,
            "SPT_NOENV": "1",  # Else a process that sets its title erases the mark in /proc.
            "TMPDIR": scratch,
        }
        """Processes that start with these variables are ended, and so are their descendants."""
        # Its input closes when the driver dies. Its own session spares it a kill of the group.
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, self.folder, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def clean_up(self) -> None:
        self._process.communicate(b"\n")  # A fork of the driver may hold the pipe open.


def _marked(folder: str) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).environ().get(_MARK) == folder:
                found |= {process, *process.children(recursive=True)}
    return found


def _kill(process: psutil.Process) -> bool:
    """Whether it was still running. psutil spares another process that has got its id."""
    with suppress(psutil.Error):
        process.kill()
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _guard(folder: str, scratch: str) -> None:
    os.read(0, 1)
    deadline = time.monotonic() + _DYING
    running = _marked(folder)
    while running and time.monotonic() < deadline:
        dying = set(filter(_kill, running))
        time.sleep(0.02)
        running = dying | _marked(folder)  # One may have started another before it was killed.
    for each in (scratch, folder):
        shutil.rmtree(each, ignore_errors=True)


if __name__ == "__main__":
    _guard(*sys.argv[1:])
