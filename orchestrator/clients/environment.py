"""The environment's client. An episode stays with one worker, which holds its state."""

import asyncio
import heapq
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from actors.environments import EnvironmentConfig
from actors.environments.exchange import Abandon, Answered, Asked, Event, Notice, Order, Start
from actors.rendezvous import World
from actors.types.episode import Answer, Ended, Policy
from actors.types.trajectory import Key
from actors.types.transcript import Row
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.worker import Worker, WorkerLost

if TYPE_CHECKING:
    from actors.roles.environment import Environment

_LOOKING = 0.1  # Seconds between calls to a worker whose episodes all wait for the policy.
_SETTLING = 0.001  # Seconds without a new order, after which those so far go out together.


@dataclass(eq=False)
class _Episode:
    key: Key
    start: Start
    policy: Policy
    ended: asyncio.Future[Ended] = field(default_factory=asyncio.Future)
    line: "_Line | None" = None
    turns: set[asyncio.Future[Answer | None]] = field(default_factory=set)
    """Those that the policy is taking."""
    replays: int = 0

    def __lt__(self, other: "_Episode") -> bool:
        return self.key < other.key

    def drop_turns(self) -> None:
        while self.turns:
            self.turns.pop().cancel()


@dataclass(eq=False)
class _Line:
    """To one worker."""

    worker: Worker["Environment"]
    episodes: dict[int, _Episode] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    has_orders: asyncio.Event = field(default_factory=asyncio.Event)

    def send(self, order: Order) -> None:
        self.orders.append(order)
        self.has_orders.set()

    async def next_orders(self) -> list[Order]:
        if all(episode.turns for episode in self.episodes.values()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.has_orders.wait(), _LOOKING)
        while self.has_orders.is_set():
            self.has_orders.clear()
            await asyncio.sleep(_SETTLING)
        orders, self.orders = self.orders, []
        return orders


class EnvironmentClient:
    def __init__(
        self, fleet: Fleet, config: EnvironmentConfig, in_process: bool, warn: Callable[[str], None]
    ) -> None:
        def build(config: EnvironmentConfig, _: World) -> "Environment":
            from actors.roles.environment import Environment

            return Environment(config)

        self._group = fleet.add_replicas("environment", config, build)
        self._concurrency = config.concurrency
        self._in_process = in_process
        self._warn = warn
        self._told: set[str] = set()
        self._numbers = itertools.count()
        self._open: set[_Episode] = set()
        self._waiting: list[_Episode] = []
        self._lines: dict[Worker[Environment], _Line] = {}
        self._calling: set[asyncio.Task[None]] = set()
        self._losses: list[WorkerLost] = []
        """Since an episode last ended."""
        self._changed = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def play(self, key: Key, row: Row, seed: int, policy: Policy) -> Ended:
        """Play one episode. To cancel this is to abandon it.

        A turn 0 starts the episode afresh. Calls of `policy` that are under way are cancelled
        then, and when the episode ends. What `policy` raises is raised here.
        """
        episode = _Episode(key, Start(next(self._numbers), row, seed), policy)
        self._open.add(episode)
        heapq.heappush(self._waiting, episode)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        self._assign()
        try:
            return await episode.ended
        finally:
            self._forget(episode)
            self._assign()

    def clear(self) -> None:
        """Abandon all work."""
        for episode in list(self._open):
            self._forget(episode)
        self._waiting.clear()
        self._losses.clear()

    async def _serve(self) -> None:
        """Hold the role's turn, so that a resize waits. Episodes go on during a repair."""
        try:
            while self._open:
                await self._group.repair(self._losses)
                self._assign()
                async with self._group.turn("play"):
                    self._assign()
                    while self._open and self._group.whole:
                        self._changed.clear()
                        await self._changed.wait()
        except Exception as error:
            self._fail(error)

    def _assign(self) -> None:
        """Give what is waiting, in the order of the keys, to the workers with fewest episodes."""

        def load(worker: Worker["Environment"]) -> int:
            return len(self._lines[worker].episodes) if worker in self._lines else 0

        while self._waiting:
            worker = min((w for w in self._group.workers if w.ready), key=load, default=None)
            if worker is None or load(worker) >= self._concurrency:
                return
            if (episode := heapq.heappop(self._waiting)).ended.done():
                continue
            if worker not in self._lines:
                self._lines[worker] = _Line(worker)
                self._calling.add(task := asyncio.create_task(self._call(self._lines[worker])))
                task.add_done_callback(self._calling.discard)
            episode.line = line = self._lines[worker]
            line.episodes[episode.start.episode] = episode
            line.send(episode.start)

    async def _call(self, line: _Line) -> None:
        """Exchange orders for events, for as long as the worker has episodes."""
        try:
            while line.episodes or line.orders:
                exchange = partial(_exchange, await line.next_orders())
                for event in await line.worker.call(exchange, concurrent=self._in_process):
                    self._hear(line, event)
        except WorkerLost:
            for episode in line.episodes.values():
                episode.drop_turns()
                episode.line, episode.replays = None, episode.replays + 1
                heapq.heappush(self._waiting, episode)
        except Exception as error:
            self._fail(error)
        finally:
            del self._lines[line.worker]
        self._assign()
        self._changed.set()

    def _hear(self, line: _Line, event: Event) -> None:
        if isinstance(event, Notice):
            if event.topic not in self._told:
                self._told.add(event.topic)
                self._warn(event.text)
        elif (episode := line.episodes.get(event.episode)) is None or episode.ended.done():
            return
        elif isinstance(event, Asked):
            if event.ask.turn == 0:
                episode.drop_turns()
            episode.turns.add(turn := asyncio.ensure_future(episode.policy(event.ask)))
            turn.add_done_callback(partial(_pass_on, episode, line, event.ticket))
        else:
            del line.episodes[event.episode]
            episode.drop_turns()
            self._losses.clear()
            counts = {**event.ended.counts, "replays": episode.replays}
            episode.ended.set_result(replace(event.ended, counts=counts))

    def _forget(self, episode: _Episode) -> None:
        episode.ended.cancel()
        episode.drop_turns()
        if episode.line and episode.line.episodes.pop(episode.start.episode, None):
            episode.line.send(Abandon(episode.start.episode))
        self._open.discard(episode)
        if not self._open:
            self._changed.set()

    def _fail(self, error: Exception) -> None:
        for episode in self._open:
            if not episode.ended.done():
                episode.ended.set_exception(error)


def _exchange(orders: list[Order], environment: "Environment") -> list[Event]:
    return environment.exchange(orders)


def _pass_on(
    episode: _Episode, line: _Line, ticket: int, turn: asyncio.Future[Answer | None]
) -> None:
    error = None if turn.cancelled() else turn.exception()
    if turn not in episode.turns or episode.ended.done():
        return
    episode.turns.remove(turn)
    if turn.cancelled():
        episode.ended.cancel()
    elif error:
        episode.ended.set_exception(error)
    else:
        line.send(Answered(episode.start.episode, ticket, turn.result()))
