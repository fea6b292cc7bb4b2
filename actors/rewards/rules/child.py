"""The process in which a rule runs. It calls the rule on the main thread, where signals work."""

import asyncio
import contextlib
import signal
from multiprocessing.connection import Connection
from typing import Any

from actors.rewards.rules.calls import Caller, describe
from actors.rewards.rules.signatures import BoundRule


def main(descriptor: int) -> None:
    """Load the rule, then answer rounds of calls: `(call, None)` at its start, then its result."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The thread that started us may block some.
    parent: Connection[Any, Any] = Connection(descriptor)
    try:
        rule = BoundRule(parent.recv())
    except Exception as error:
        parent.send(describe(error))
        return
    parent.send(None)
    with asyncio.Runner() as runner, contextlib.suppress(EOFError):
        caller = Caller(rule, runner, parent.send)
        while True:
            caller.run(parent.recv())
