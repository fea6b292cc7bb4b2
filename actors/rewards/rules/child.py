"""The process in which a rule runs. It calls the rule on the main thread, where signals work."""

import asyncio
import contextlib
import inspect
import signal
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from actors.rewards.rewarder import Score
from actors.rewards.rules.process import Call
from actors.rewards.rules.signatures import BoundRule, ResultError
from actors.types.transcript import Transcript

ASYNC_CALLS = 32
"""How many calls of an async rule are under way at once."""

Calls = Iterator[tuple[Call, list[Transcript]]]


def main(descriptor: int) -> None:
    """Load the rule, then answer rounds of calls: `(call, None)` at its start, then its result."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The thread that started us may block some.
    parent: Connection[Any, Any] = Connection(descriptor)
    try:
        rule = BoundRule(parent.recv())
    except Exception as error:
        parent.send(_describe(error))
        return
    parent.send(None)
    # One event loop for good, since a rule may keep a client that is bound to it.
    with asyncio.Runner() as runner, contextlib.suppress(EOFError):
        while True:
            calls = iter(parent.recv().items())
            if inspect.iscoroutinefunction(rule.function):
                runner.run(_run_together(rule, calls, parent))
            else:
                _run_in_turn(rule, calls, parent, runner)


def _run_in_turn(
    rule: BoundRule, calls: Calls, parent: "Connection[Any, Any]", runner: asyncio.Runner
) -> None:
    for call, transcripts in calls:
        with _reported(call, parent) as scores:
            result = rule.call(transcripts)
            if inspect.iscoroutine(result):  # An async function behind a plain wrapper.
                result = runner.run(result)
            scores += rule.read(result, len(call))


async def _run_together(rule: BoundRule, calls: Calls, parent: "Connection[Any, Any]") -> None:
    async def take_calls() -> None:
        for call, transcripts in calls:
            with _reported(call, parent) as scores:
                scores += rule.read(await rule.call(transcripts), len(call))

    await asyncio.gather(*(take_calls() for _ in range(ASYNC_CALLS)))


@contextlib.contextmanager
def _reported(call: Call, parent: "Connection[Any, Any]") -> Iterator[list[Score]]:
    parent.send((call, None))
    scores: list[Score] = []
    try:
        yield scores
    except BaseException as error:  # sys.exit() in a rule is that sample's failure too.
        parent.send((call, _describe(error)))
    else:
        parent.send((call, scores))


def _describe(error: BaseException) -> str:
    """The exception in one line, with the innermost place that is not ours."""
    if isinstance(error, ResultError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    place = f" at {Path(theirs[-1].filename).name}:{theirs[-1].lineno}" if theirs else ""
    return f"{type(error).__name__}{place}: {repr(str(error))[1:-1]:.500}"
