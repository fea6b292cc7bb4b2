"""Runs a round of a rule's calls on this thread, and turns what they raise into text."""

import asyncio
import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from actors.rewards.rules.signatures import BoundRule, ResultError
from actors.types.score import Score
from actors.types.transcript import Transcript

ASYNC_CALLS = 32
"""How many calls of an async rule are under way at once."""

Call = tuple[int, ...]
"""The samples that one call of the function gets, by index."""
Event = tuple[Call, list[Score] | str | None]
"""None as a call starts, and then its scores or the text of its exception."""


@dataclass(frozen=True)
class Caller:
    rule: BoundRule
    runner: asyncio.Runner
    """One event loop for good, since a rule may keep a client that is bound to it."""
    send: Callable[[Event], None]
    interrupts: Callable[[BaseException], bool] = lambda error: False
    """Whether an exception ends the round, and is no failure of its call."""

    def run(self, calls: Mapping[Call, list[Transcript]]) -> None:
        if inspect.iscoroutinefunction(self.rule.function):
            self.runner.run(self._run_together(iter(calls.items())))
            return
        for call, transcripts in calls.items():
            with self._reported(call) as scores:
                result = self.rule.call(transcripts)
                if inspect.iscoroutine(result):  # An async function behind a plain wrapper.
                    result = self.runner.run(result)
                scores += self.rule.read(result, len(call))

    async def _run_together(self, calls: Iterator[tuple[Call, list[Transcript]]]) -> None:
        errors: list[BaseException] = []

        async def take_calls() -> None:
            try:
                for call, transcripts in calls:
                    with self._reported(call) as scores:
                        scores += self.rule.read(await self.rule.call(transcripts), len(call))
            except BaseException as error:
                # A TaskGroup would let the others run on first, into their own breakpoints.
                errors.append(error)
                for task in tasks:
                    task.cancel()

        tasks = [asyncio.create_task(take_calls()) for _ in range(ASYNC_CALLS)]
        await asyncio.gather(*tasks, return_exceptions=True)
        if errors:
            raise errors[0]

    @contextlib.contextmanager
    def _reported(self, call: Call) -> Iterator[list[Score]]:
        self.send((call, None))
        scores: list[Score] = []
        try:
            yield scores
        except BaseException as error:  # sys.exit() in a rule is that sample's failure too.
            if self.interrupts(error):
                raise
            self.send((call, describe(error)))
        else:
            self.send((call, scores))


def describe(error: BaseException) -> str:
    """The exception in one line, with the innermost place that is not ours."""
    if isinstance(error, ResultError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    place = f" at {Path(theirs[-1].filename).name}:{theirs[-1].lineno}" if theirs else ""
    return f"{type(error).__name__}{place}: {repr(str(error))[1:-1]:.500}"
