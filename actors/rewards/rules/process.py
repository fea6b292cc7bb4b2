"""The parent's side of the process in which a rule runs."""

import asyncio
import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from typing import NamedTuple

from actors.errors import InputError
from actors.rewards.rules.calls import Result
from actors.rewards.rules.child import Overran, Report
from actors.rewards.rules.signatures import Rule
from actors.types.transcript import Transcript

LOAD_SECONDS = 300.0
_PIPE_BYTES = 64 * 2**10  # Linux gives a socket pair three times that.
_FRAME_BYTES = 1024  # What the kernel charges for a message, beyond its content.
CHILD = (
    "import sys; descriptor, *sys.path = sys.argv[1:]; del sys.argv[1:];"
    "from actors.rewards.rules.child import main; main(int(descriptor))"
)
# The guard leads the child's process group. Its input closes when we die, even by SIGKILL, and it
# then kills the group. A thread in the child could not: user code may never release the GIL.
# PR_SET_PDEATHSIG would fire when the starting thread ends, and would spare grandchildren.
GUARD = "trap '' HUP INT TERM; read line; kill -s KILL 0"


class Stopped(NamedTuple):
    """In place of a call's result: the child died, or was silent for a whole deadline."""

    reason: str
    suspects: int
    """How many calls were under way."""
    place: int | None
    """This call's among them. None: it had not begun."""


class RuleProcess:
    """A child that has loaded the rule. All its calls have to come from one event loop."""

    def __init__(self, role: str, rule: Rule) -> None:
        self._deadline = rule.deadline
        self._numbers = itertools.count()
        self._owed: dict[int, asyncio.Future[Result | Overran | Stopped]] = {}
        self._begun: set[int] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._silence: asyncio.TimerHandle | None = None
        self._sender = ThreadPoolExecutor(1)
        self._sending: Future[None] | None = None
        self._unread: dict[int, int] = {}
        """The bytes of each call that has not begun."""
        self._backlog = 0
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD], stdin=subprocess.PIPE, process_group=0
        )
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-c", CHILD, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our own output may be data, which a stray print would corrupt.
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        self.alive = True
        loaded = self._load(rule)
        if isinstance(loaded, str):
            self.stop()
            raise InputError(f"{role}.function: cannot load {rule.function}: {loaded}")
        self.is_async = loaded

    @property
    def busy(self) -> bool:
        return bool(self._owed)

    async def call(self, transcripts: Sequence[Transcript]) -> Result | Overran | Stopped:
        """Cancelling it ends the child, which may be in the middle of the call."""
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._connection.fileno(), self._receive)
        number = next(self._numbers)
        message = pickle.dumps((number, transcripts))
        answer = asyncio.Future[Result | Overran | Stopped]()
        self._owed[number] = answer
        if len(self._owed) == 1:
            self._listen()
        # A child that hangs reads nothing. So what might fill the pipe is sent by another thread.
        self._unread[number] = size = len(message) + _FRAME_BYTES
        self._backlog += size
        if self._backlog <= _PIPE_BYTES and (self._sending is None or self._sending.done()):
            with contextlib.suppress(OSError):  # The reader finds out how it died.
                self._connection.send_bytes(message)
        else:
            self._sending = self._sender.submit(self._connection.send_bytes, message)
        try:
            return await answer
        except asyncio.CancelledError:
            self.stop()
            raise

    def stop(self, reason: str = "the rule was stopped") -> None:
        """End the child and everything that it started."""
        if not self.alive:
            return
        self.alive = False
        places = {number: place for place, number in enumerate(sorted(self._begun))}
        for number, answer in self._owed.items():
            if not answer.cancelled():
                answer.set_result(Stopped(reason, len(places), places.get(number)))
        self._owed.clear()
        if self._loop:
            self._loop.remove_reader(self._connection.fileno())
            self._listen()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._child.kill()  # It may have left the group.
        self._child.wait()
        self._guard.communicate()
        self._sender.submit(self._connection.close)
        self._sender.shutdown(wait=False)

    def _load(self, rule: Rule) -> bool | str:
        """Whether the rule is async, or why it did not load."""
        try:
            self._connection.send(rule)
            if not self._connection.poll(LOAD_SECONDS):
                return overran(LOAD_SECONDS)
            loaded: bool | str = self._connection.recv()
        except (EOFError, OSError):
            return self._death()
        return loaded

    def _receive(self) -> None:
        try:
            report: Report = self._connection.recv()
        except (EOFError, OSError):
            self.stop(self._death())
            return
        if report:
            number, result = report
            if result is None:
                self._begun.add(number)
                self._backlog -= self._unread.pop(number)
            else:
                self._begun.remove(number)
                if not (answer := self._owed.pop(number)).cancelled():
                    answer.set_result(result)
        self._listen()

    def _listen(self) -> None:
        """Give the child one deadline from now to say something, if it owes anything."""
        if self._silence:
            self._silence.cancel()
        if self._loop and self._owed:
            reason = overran(self._deadline)
            self._silence = self._loop.call_later(self._deadline, self.stop, reason)

    def _death(self) -> str:
        try:
            status = self._child.wait(5)
        except subprocess.TimeoutExpired:
            return "the rule closed the connection to its worker"
        return f"the rule's process {how_it_ended(status)}"


def overran(seconds: float) -> str:
    return f"the rule was stopped at its deadline of {seconds:g} s"


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
