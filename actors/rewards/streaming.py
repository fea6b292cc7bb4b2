"""Rewarders that take new samples while others are under way, and give each score as it ends."""

import asyncio
import threading
import time
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from actors.rewards.rewarder import Rewarder, RewarderConfig
from actors.types.score import Score
from actors.types.trajectory import Key
from actors.types.transcript import Transcript

T = TypeVar("T")
Batch = Mapping[Key, Transcript]

POLL_SECONDS = 0.04
"""How long an exchange waits for what is owed. A score, or a new sample, is at most that late."""
POLLS_A_SECOND = 400
"""Of all a rewarder's workers. Many workers each wait longer, to spare the driver."""


class Exchange(NamedTuple):
    scores: Mapping[Key, Score]
    full: bool = False
    """A new sample would have to wait."""
    returned: Sequence[Key] = ()
    """Not begun, and for another worker to score."""


class Split(NamedTuple):
    """In place of a call's scores: its samples go again, in calls of this size."""

    size: int
    counts: Mapping[str, float]


@dataclass
class _Stream:
    """The samples of one epoch."""

    epoch: int | None
    waiting: deque[Batch] = field(default_factory=deque)
    again: deque[Batch] = field(default_factory=deque)
    """The parts of calls that were split. They go first."""
    running: set[asyncio.Task[None]] = field(default_factory=set)
    scores: dict[Key, Score] = field(default_factory=dict)
    """Since the last exchange."""
    spent: dict[Key, Counter[str]] = field(default_factory=dict)
    """The counts of calls that were split, under their first sample."""
    error: Exception | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Nothing is left to wait for."""


class StreamingRewarder(Rewarder):
    """Its calls run on an event loop in a thread of its own, `slots` at a time."""

    waits_are_bounded: ClassVar[bool] = False
    """Each has a limit of its own, so a worker whose loop answers is not hung."""

    def __init__(self, name: str, config: RewarderConfig) -> None:
        super().__init__(name, config)
        self._stream = _Stream(None)
        self._progressed = time.monotonic()
        self._loop = _Loop(f"rewards.{name}")

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many calls may be under way."""

    @abstractmethod
    def calls(self, samples: Batch) -> list[Batch]:
        """Divide samples that have just come into those that are scored together."""

    @abstractmethod
    async def score_call(self, transcripts: list[Transcript]) -> list[Score] | Split:
        """As `score`. It is cancelled if its samples are abandoned."""

    async def release(self) -> None:
        """As `close`, on the loop."""

    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        samples = {Key(0, 0, i): each for i, each in enumerate(transcripts)}
        scores = self._loop.run(self._score_all(samples))
        return [scores[key] for key in samples]

    def exchange(self, epoch: int, samples: Batch, others_idle: bool = False) -> Exchange:
        """Add the samples to those under way, wait a moment, and give the scores that are new.

        A later `epoch` abandons all the samples of an earlier one, whose keys may then come again.
        """
        return self._loop.run(self._exchange(epoch, samples, others_idle))

    def report_progress(self) -> None:
        self._progressed = time.monotonic()
        super().report_progress()

    def close(self) -> None:
        self._loop.close(self._close)

    async def _close(self) -> None:
        await self._begin(None)
        await self.release()

    async def _score_all(self, samples: Batch) -> dict[Key, Score]:
        stream = await self._begin(None)
        self._add(stream, samples)
        await stream.settled.wait()
        if stream.error:
            raise stream.error
        return stream.scores

    async def _exchange(self, epoch: int, samples: Batch, others_idle: bool) -> Exchange:
        stream, config = self._stream, self.config
        if stream.epoch is None or epoch > stream.epoch:
            stream = await self._begin(epoch)
        elif epoch < stream.epoch:
            return Exchange({})
        self._add(stream, samples)
        try:
            async with asyncio.timeout(max(POLL_SECONDS, config.workers / POLLS_A_SECOND)):
                await stream.settled.wait()
        except TimeoutError:
            # Exchanges return even from work that is stuck, so the driver's timeout cannot see it.
            if not self.waits_are_bounded and time.monotonic() - self._progressed > config.timeout:
                raise TimeoutError(f"no call ended in {config.timeout:g} s") from None
        if stream.error:
            raise stream.error
        scores, stream.scores, returned = stream.scores, {}, []
        if others_idle and not scores:
            returned = [key for call in stream.waiting for key in call]
            stream.waiting.clear()
        return Exchange(scores, len(stream.running) >= self.slots, returned)

    async def _begin(self, epoch: int | None) -> _Stream:
        old, new = self._stream, _Stream(epoch)
        self._stream = new
        _abandon(old)
        await asyncio.gather(*old.running, return_exceptions=True)
        return new

    def _add(self, stream: _Stream, samples: Batch) -> None:
        if samples and stream is self._stream and not stream.error:
            if not stream.running:
                self.report_progress()
            stream.waiting.extend(self.calls(samples))
            stream.settled.clear()
        self._fill(stream)

    def _fill(self, stream: _Stream) -> None:
        def end(task: asyncio.Task[None]) -> None:
            stream.running.remove(task)
            self._fill(stream)

        while (calls := stream.again or stream.waiting) and len(stream.running) < self.slots:
            stream.running.add(task := asyncio.create_task(self._run(stream, calls.popleft())))
            task.add_done_callback(end)
        if not stream.running:
            stream.settled.set()

    async def _run(self, stream: _Stream, call: Batch) -> None:
        try:
            result = await self.score_call(list(call.values()))
            if isinstance(result, Split):
                stream.spent.setdefault(next(iter(call)), Counter()).update(result.counts)
                stream.again.extend(batches(call, result.size))
            else:
                for key, score in zip(call, result, strict=True):
                    if spent := stream.spent.pop(key, None):
                        spent.update(score.counts)
                        score = replace(score, counts=dict(spent))
                    stream.scores[key] = score
        except Exception as error:  # The run ends either way, so do not sit out the other calls.
            stream.error = stream.error or error
            _abandon(stream)
        self.report_progress()


def _abandon(stream: _Stream) -> None:
    stream.waiting.clear()
    stream.again.clear()
    for task in stream.running:
        task.cancel()


def batches(samples: Batch, size: int) -> list[Batch]:
    pairs = list(samples.items())
    return [dict(pairs[start : start + size]) for start in range(0, len(pairs), size)]


class _Loop:
    """An event loop in a thread, from its first use. It goes on between a worker's calls."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._closing = asyncio.Event()
        self._open = threading.RLock()  # Work that reached a loop as it closed would never end.

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._open:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._thread.start()
            answer = asyncio.run_coroutine_threadsafe(work, self._loop.result())
        return answer.result()

    def close(self, last: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with self._open:
            if not self._closing.is_set():
                self.run(last())
                self._loop.result().call_soon_threadsafe(self._closing.set)
                assert self._thread
                self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner() as runner:
            self._loop.set_result(runner.get_loop())
            runner.run(self._closing.wait())
