"""A rule in the calling thread, where a debugger reaches it. It has no deadline."""

import asyncio
import bdb
import contextlib
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy

from actors.errors import InputError, RunError
from actors.rewards.rules.calls import Call, Caller, Event, describe
from actors.rewards.rules.signatures import BoundRule, Rule
from actors.types.score import Score
from actors.types.transcript import Transcript


class InlineRule:
    """Stands in for `RuleProcess`. As there, the rule gets copies, which it may change."""

    def __init__(self, role: str, rule: Rule) -> None:
        self.role = role
        self.runner = asyncio.Runner()
        with self._interruptible() as interrupts:
            try:
                self.rule = BoundRule(deepcopy(rule))
            except BaseException as error:
                if interrupts(error):
                    raise
                problem = f"cannot load {rule.function}: {describe(error)}"
                raise InputError(f"{role}.function: {problem}") from None

    def run(
        self, calls: list[Call], transcripts: Sequence[Transcript]
    ) -> Iterator[tuple[Call, list[Score] | str]]:
        """Each call, with its scores or with the text of its exception."""
        events: list[Event] = []
        copies = deepcopy({call: [transcripts[i] for i in call] for call in calls})
        with self._interruptible() as interrupts:
            Caller(self.rule, self.runner, events.append, interrupts).run(copies)
        return ((call, result) for call, result in events if result is not None)

    def stop(self) -> None:
        self.runner.close()

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[Callable[[BaseException], bool]]:
        """Gives the test for an exception that comes from the user, and not from the rule."""
        # Read now, because a handler may replace itself before it raises.
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        codes = {getattr(handler, "__code__", None) for handler in handlers}

        def interrupts(error: BaseException) -> bool:
            if isinstance(error, asyncio.CancelledError):
                return _is_cancelling()
            signalled = any(f.f_code in codes for f, _ in traceback.walk_tb(error.__traceback__))
            return signalled or isinstance(error, KeyboardInterrupt | bdb.BdbQuit)

        try:
            yield interrupts
        except bdb.BdbQuit:
            raise RunError(f"{self.role}: you quit the debugger, which ends the run") from None


def _is_cancelling() -> bool:
    """Whether the running task was told to end. A rule may also await another that was."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return False
    return task is not None and task.cancelling() > 0
