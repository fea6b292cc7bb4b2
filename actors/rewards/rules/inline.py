"""A rule in the calling thread, where a debugger reaches it. It has no deadline."""

import asyncio
import bdb
import contextlib
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy

from actors.errors import InputError, RunError
from actors.rewards.rules.calls import Caller, Result, describe
from actors.rewards.rules.signatures import BoundRule, Rule
from actors.types.score import Score
from actors.types.transcript import Transcript


class InlineRule:
    """As in a child process, the rule gets copies, which it may change."""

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

    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        if self.rule.signature.batched and len(transcripts) > 1:
            (whole,) = self._run([transcripts])
            if not isinstance(whole, str):
                return whole
        results = self._run([[each] for each in transcripts])
        return [Score(error=each) if isinstance(each, str) else each[0] for each in results]

    def _run(self, calls: list[Sequence[Transcript]]) -> list[Result]:
        calls = [deepcopy(call) for call in calls]
        with self._interruptible() as interrupts:
            caller = Caller(self.rule, self.runner, interrupts)
            if self.rule.is_async:
                return self.runner.run(self._run_together(caller, calls))
            return [caller.call(call) for call in calls]

    async def _run_together(
        self, caller: Caller, calls: list[Sequence[Transcript]]
    ) -> list[Result]:
        waiting, results, errors = enumerate(calls), dict[int, Result](), list[BaseException]()

        async def take_calls() -> None:
            try:
                for i, call in waiting:
                    results[i] = await caller.call_async(call)
            except BaseException as error:
                # A TaskGroup would let the others run on first, into their own breakpoints.
                errors.append(error)
                for task in tasks:
                    task.cancel()

        tasks = [asyncio.create_task(take_calls()) for _ in calls[: self.rule.rule.concurrency]]
        await asyncio.gather(*tasks, return_exceptions=True)
        if errors:
            raise errors[0]
        return [results[i] for i in range(len(calls))]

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
