"""Calls a rule on this thread, and turns what it raises into text."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from actors.rewards.rules.signatures import BoundRule, ResultError
from actors.types.score import Score
from actors.types.transcript import Transcript

Result = list[Score] | str
"""A call's scores, or the text of its exception."""


@dataclass(frozen=True)
class Caller:
    rule: BoundRule
    runner: asyncio.Runner
    """One event loop for good, since a rule may keep a client that is bound to it."""
    interrupts: Callable[[BaseException], bool] = lambda error: False
    """Whether an exception is no failure of its call, and has to be raised."""

    def call(self, transcripts: Sequence[Transcript]) -> Result:
        try:
            result = self.rule.call(transcripts)
            if inspect.iscoroutine(result):  # An async function behind a plain wrapper.
                result = self.runner.run(result)
            return self.rule.read(result, len(transcripts))
        except BaseException as error:
            return self._failure(error)

    async def call_async(self, transcripts: Sequence[Transcript]) -> Result:
        try:
            return self.rule.read(await self.rule.call(transcripts), len(transcripts))
        except BaseException as error:
            return self._failure(error)

    def _failure(self, error: BaseException) -> str:
        """sys.exit() in a rule is that sample's failure too."""
        if self.interrupts(error):
            raise error
        return describe(error)


def describe(error: BaseException) -> str:
    """The exception in one line, with the innermost place that is not ours."""
    if isinstance(error, ResultError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    place = f" at {Path(theirs[-1].filename).name}:{theirs[-1].lineno}" if theirs else ""
    return f"{type(error).__name__}{place}: {repr(str(error))[1:-1]:.500}"
