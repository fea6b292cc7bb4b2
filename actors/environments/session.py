"""All the episodes that one worker is playing, on one event loop."""

import asyncio
import importlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from actors.environments.config import EnvironmentConfig
from actors.environments.episode import Episode, Play
from actors.environments.exchange import (
    Abandon,
    Answered,
    Asked,
    Event,
    Finished,
    Notice,
    Order,
    Start,
)
from actors.environments.failures import Failure, Overran
from actors.environments.processes.parent import CLOSING
from actors.errors import InputError
from actors.types.episode import COUNTS, Answer, Ask, Ended

# An engine batches what is waiting, so events are gathered while they keep coming.
_LULL = 0.025  # Seconds without an event, after which the slow ones are left behind.
_GATHERING = 0.25  # Seconds, at most


@asynccontextmanager
async def opened(config: EnvironmentConfig) -> AsyncIterator["Session"]:
    if problems := list(config.missing()):
        raise InputError.listing(problems)
    kind = importlib.import_module(f"actors.environments.kinds.{config.kind}")
    async with AsyncExitStack() as stack:
        session = Session(config, await kind.load(config, stack))
        stack.push_async_callback(session.abandon_all)
        yield session


class Session:
    def __init__(self, config: EnvironmentConfig, play: Play) -> None:
        self._config = config
        self._play = play
        self._episodes: dict[int, asyncio.Task[Ended]] = {}
        self._answers: dict[int, asyncio.Future[Answer | None]] = {}
        self._tickets = itertools.count()
        self._working: set[int] = set()
        """The episodes that have not been heard of since their last order."""
        self._events: list[Event] = []
        self._heard = asyncio.Event()
        self._told: set[str] = set()
        self._bug: BaseException | None = None

    async def exchange(self, orders: Sequence[Order]) -> list[Event]:
        """Returns soon, with or without events, since the next orders wait for that."""
        for order in orders:
            self._follow(order)
        end = time.monotonic() + _GATHERING
        while self._working and time.monotonic() < end and await self._hears_more():
            pass
        if self._bug:
            raise self._bug
        events, self._events = self._events, []
        return events

    async def abandon_all(self) -> None:
        for number in self._episodes:
            self._follow(Abandon(number))
        if self._episodes:
            await asyncio.wait(self._episodes.values(), timeout=CLOSING)

    async def _hears_more(self) -> bool:
        self._heard.clear()
        try:
            async with asyncio.timeout(_LULL):
                return await self._heard.wait()
        except TimeoutError:
            return self._heard.is_set()

    def _follow(self, order: Order) -> None:
        match order:
            case Start():
                self._episodes[order.episode] = task = asyncio.create_task(self._attempts(order))
                task.add_done_callback(partial(self._finish, order.episode))
                self._working.add(order.episode)
            case Answered() if (waiting := self._answers.get(order.ticket)) and not waiting.done():
                waiting.set_result(order.answer)
                self._working.add(order.episode)
            # A second cancellation would cut its `close` short.
            case Abandon() if (
                going := self._episodes.get(order.episode)
            ) and not going.cancelling():
                going.cancel()
                self._working.discard(order.episode)

    async def _attempts(self, start: Start) -> Ended:
        counts = Counter(dict.fromkeys(COUNTS, 0))
        policy = partial(self._ask, start.episode)
        while True:
            episode = Episode(self._config, start.row, start.seed, policy, self._tell)
            try:
                await self._play(episode)
            except Failure as failure:
                counts["timeouts"] += isinstance(failure, Overran)
                if counts["retries"] == self._config.retries:
                    return Ended(error=str(failure), counts=dict(counts))
                counts["retries"] += 1
                self._tell("retry", f"environment: {start.row.name} is played again: {failure}")
                continue
            counts.update(episode.counts)
            if episode.ending != "done":
                counts[episode.ending] += 1
            return Ended(episode.rewards, episode.ending, _lack_of_turns(episode), dict(counts))

    async def _ask(self, episode: int, ask: Ask) -> Answer | None:
        ticket = next(self._tickets)
        self._answers[ticket] = asyncio.Future()
        self._report(Asked(episode, ticket, ask))
        try:
            return await self._answers[ticket]
        finally:
            del self._answers[ticket]

    def _finish(self, episode: int, task: asyncio.Task[Ended]) -> None:
        del self._episodes[episode]
        if task.cancelled():
            return
        if error := task.exception():
            self._bug = error
        else:
            self._report(Finished(episode, task.result()))

    def _report(self, event: Asked | Finished) -> None:
        self._events.append(event)
        self._working.discard(event.episode)
        self._heard.set()

    def _tell(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._events.append(Notice(topic, text))


def _lack_of_turns(episode: Episode) -> str | None:
    if episode.last is not None:
        return None
    if episode.ending == "max_tokens":
        return "its prompt leaves no room for a turn in environment.max_tokens or in the context"
    return "the agent returned before the policy had taken a turn. Give its client base_url"
