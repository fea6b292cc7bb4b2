"""One episode, as its agent's requests make it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actors.bridge.messages import BadMessage, read_message
from actors.environments.agents.history import History
from actors.environments.agents.protocol import ChatRequest, Refusal, completion
from actors.environments.episode import Episode


@dataclass
class _Exchange:
    reply: asyncio.Task[dict[str, Any] | None]
    abandoned: bool = False
    """Its client left before the reply came."""


class Conversation:
    def __init__(self, episode: Episode, clock: asyncio.Timeout) -> None:
        """`clock` is set to run only while the agent waits for no turn of the policy."""
        self._episode = episode
        self._clock = clock
        self._history = History()
        self._exchanges: dict[bytes, list[_Exchange]] = {}
        self._under_way = 0
        self._over = False

    async def reply(self, request: ChatRequest, digest: bytes, retried: bool) -> dict[str, Any]:
        """A request that is sent again gets the same turn if the first reply did not arrive."""
        if self._over:
            raise Refusal("this episode has ended", "invalid_api_key", 401)
        earlier = self._exchanges.get(digest, [])
        exchange = next((each for each in earlier if each.abandoned), None)
        exchange = exchange or (earlier[-1] if retried and earlier else None)
        if exchange is None:
            exchange = _Exchange(asyncio.create_task(self._take_turn(request)))
            self._exchanges[digest] = [*earlier, exchange]
        exchange.abandoned = False
        try:
            await asyncio.wait([exchange.reply])
        except asyncio.CancelledError:
            exchange.abandoned = True
            raise
        if exchange.reply.cancelled():
            raise Refusal("this episode has ended", "invalid_api_key", 401)
        if (reply := exchange.reply.result()) is None:
            raise Refusal(
                "This model's maximum context length is used up: the episode has reached "
                f"environment.{self._episode.ending}.",
                "context_length_exceeded",
            )
        return reply

    def end(self) -> None:
        self._over = True
        for exchanges in self._exchanges.values():
            for exchange in exchanges:
                exchange.reply.cancel()

    async def _take_turn(self, request: ChatRequest) -> dict[str, Any] | None:
        episode = self._episode
        if episode.out_of_turns:  # The clock runs on, or an agent could ask for ever.
            episode.reach("max_turns")
            return None
        self._tell_of_settings(request)
        after, since = self._history.find(request.messages, request.tools)
        if after is None:
            episode.counts["rewrites"] += episode.last is not None
        observed = [
            episode.observe(each) if after is not None or each["role"] == "tool" else each
            for each in since
        ]
        self._count_turns(+1)
        try:
            turn = await episode.ask(after, observed, request.tools, request.limit)
        finally:
            self._count_turns(-1)
        if turn is None:
            return None
        malformed = turn.answer.malformed is not None
        episode.counts["tool_calls"] += len(turn.answer.message.get("tool_calls", [])) + malformed
        episode.counts["bad_calls"] += malformed
        # A reply that `stop` cuts short is not what was sampled, and so will match nothing.
        with suppress(BadMessage):
            said = read_message(turn.answer.message, "the reply")
            self._history.add(turn.number, [*request.messages, said], request.tools)
        return completion(request, turn)

    def _count_turns(self, change: int) -> None:
        self._under_way += change
        if not (self._over or self._clock.expired()):
            due = asyncio.get_running_loop().time() + self._episode.config.deadline
            self._clock.reschedule(None if self._under_way else due)

    def _tell_of_settings(self, request: ChatRequest) -> None:
        for key in request.overridden:
            self._episode.tell(
                f"setting {key}",
                f"environment: the agent's {key} is overridden, since it would bias training. "
                "The rollout section says how the policy samples",
            )
        if request.stop:
            self._episode.tell(
                "setting stop",
                "environment: the agent's stop cuts the text that it gets, but the policy samples "
                "on, and all of that trains. Set rollout.stop to the same strings",
            )
