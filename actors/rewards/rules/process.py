"""The parent's side of the process in which a rule runs."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing import Pipe
from typing import Any

from actors.errors import InputError
from actors.progress import report_progress
from actors.rewards.rules.calls import Call
from actors.rewards.rules.signatures import Rule
from actors.types.score import Score
from actors.types.transcript import Transcript

LOAD_SECONDS = 300.0
CHILD = (
    "import sys; descriptor, *sys.path = sys.argv[1:]; del sys.argv[1:];"
    "from actors.rewards.rules.child import main; main(int(descriptor))"
)
# The guard leads the child's process group. Its input closes when we die, even by SIGKILL, and it
# then kills the group. A thread in the child could not: user code may never release the GIL.
# PR_SET_PDEATHSIG would fire when the starting thread ends, and would spare grandchildren.
GUARD = "trap '' HUP INT TERM; read line; kill -s KILL 0"


class Stopped(Exception):
    """The child died or overran its deadline, while the calls in `running` were under way."""

    def __init__(self, reason: str, running: list[Call]) -> None:
        super().__init__(reason)
        self.running = running


class RuleProcess:
    """A child that has loaded the rule. One that was stopped is replaced at the next call."""

    def __init__(self, role: str, rule: Rule, deadline: float) -> None:
        self.role, self.rule, self.deadline = role, rule, deadline
        self.alive = False
        self._start()

    def run(
        self, calls: list[Call], transcripts: Sequence[Transcript]
    ) -> Iterator[tuple[Call, list[Score] | str]]:
        """Yield each call as it ends, with its scores or with the text of its exception."""
        if not self.alive:
            self._start()
            report_progress()
        started: dict[Call, float] = {}
        left = len(calls)
        try:
            self.connection.send({call: [transcripts[i] for i in call] for call in calls})
            while left:
                oldest = next(iter(started.values()), time.monotonic())
                call, result = self._receive(oldest + self.deadline - time.monotonic())
                if result is None:
                    started[call] = time.monotonic()
                else:
                    del started[call]
                    left -= 1
                    yield call, result
        except (EOFError, OSError) as error:
            raise Stopped(self._explain(error, self.deadline), list(started)) from None
        finally:
            if left:
                self.stop()

    def stop(self) -> None:
        """End the child and everything that it started."""
        if not self.alive:
            return
        self.alive = False
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.guard.pid, signal.SIGKILL)
        self.child.kill()  # It may have left the group.
        self.child.wait()
        self.guard.communicate()
        self.connection.close()

    def _start(self) -> None:
        self.guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD], stdin=subprocess.PIPE, process_group=0
        )
        self.connection, theirs = Pipe()
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-u", "-c", CHILD, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our own output may be data, which a stray print would corrupt.
                pass_fds=[theirs.fileno()],
                process_group=self.guard.pid,
            )
        self.alive = True
        try:
            self.connection.send(self.rule)
            problem = self._receive(LOAD_SECONDS)
        except (EOFError, OSError) as error:
            problem = self._explain(error, LOAD_SECONDS)
        if problem:
            self.stop()
            raise InputError(f"{self.role}.function: cannot load {self.rule.function}: {problem}")

    def _receive(self, seconds: float) -> Any:
        if not self.connection.poll(max(seconds, 0)):
            raise TimeoutError
        return self.connection.recv()

    def _explain(self, error: Exception, seconds: float) -> str:
        try:
            status = self.child.wait(0 if isinstance(error, TimeoutError) else 5)
        except subprocess.TimeoutExpired:
            return f"the rule was stopped at its deadline of {seconds:g} s"
        if status < 0:
            return f"the rule's process died of signal {-status} ({signal.strsignal(-status)})"
        return f"the rule's process exited with status {status}"
