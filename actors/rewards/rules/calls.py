"""Calls a rule on this thread, and turns what it raises into text."""

import asyncio
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from actors.rewards.rules.signatures import BoundRule, ResultError
from actors.types.score import Score
from actors.types.transcript import Transcript

Result = list[Score] | str
"""A call's scores, or the text of its exception."""
_OURS = Path(__file__).parents[2]
_PYTHONS = sysconfig.get_path("stdlib")
_PLACES = 3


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
    """The exception in one line, with the innermost places in the user's own code."""
    if isinstance(error, ResultError):
        return str(error)
    frames = list(traceback.extract_tb(error.__traceback__))
    while isinstance(error, BaseExceptionGroup):  # Its own text is only a count.
        error = error.exceptions[0]
        frames += traceback.extract_tb(error.__traceback__)
    places = ", called from ".join(map(_place, reversed(_theirs(frames)[-_PLACES:])))
    return f"{type(error).__name__}{places and ' at '}{places}: {repr(str(error))[1:-1]:.500}"


def _theirs(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Those in installed packages count only if the user's code is itself one of them."""
    own, installed = [], []
    for frame in frames:
        path = Path(frame.filename)
        if path.is_relative_to(_OURS) or frame.filename.startswith("<"):
            continue
        if {"site-packages", "dist-packages"} & set(path.parts):
            installed.append(frame)
        elif not path.is_relative_to(_PYTHONS):
            own.append(frame)
    return own or installed


def _place(frame: traceback.FrameSummary) -> str:
    """Without the line's text, which may hold a key."""
    function = "" if frame.name.startswith("<") else f" in {frame.name}"
    return f"{Path(frame.filename).name}:{frame.lineno}{function}"
