"""Playing episodes: an environment asks for turns, the engines sample them, and they are joined."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from actors.environments import EnvironmentConfig
from actors.errors import RunError
from actors.types.context import Context
from actors.types.episode import COUNTS, Answer, Ask, Ended
from actors.types.sample import Sample
from actors.types.score import Score
from actors.types.trajectory import Dropped, Request, Trajectory
from actors.types.transcript import Transcript
from orchestrator.algorithm import seeds
from orchestrator.clients.environment import EnvironmentClient
from orchestrator.clients.rollout import RolloutClient
from orchestrator.cluster.tasks import together, unattended
from orchestrator.config.schema import ENVIRONMENT


class Episodes:
    def __init__(
        self,
        environment: EnvironmentClient,
        rollout: RolloutClient,
        config: EnvironmentConfig,
        max_tokens: int,
    ) -> None:
        self._environment = environment
        self._rollout = rollout
        self._on_error = config.on_error
        self._max_tokens = max_tokens
        self._groups: set[asyncio.Future[list[Sample]]] = set()
        self._serials = itertools.count(1)
        """An abandoned turn may still be with an engine when its episode is played again."""
        self.working: asyncio.Future[None] | None = None
        """Done when no episode is left."""

    def submit(self, requests: Sequence[Request]) -> asyncio.Future[list[Sample]]:
        """One group. Its environments share a seed, so that its episodes can be compared."""
        seed = requests[0].seed % 2**32
        group = asyncio.create_task(together(self._play(request, seed) for request in requests))
        if not self._groups:
            self.working = asyncio.Future()
        self._groups.add(group)
        group.add_done_callback(self._forget)
        return unattended(group)

    def clear(self) -> None:
        """Abandon all work."""
        for group in self._groups:
            group.cancel()
        self._environment.clear()

    def _forget(self, group: asyncio.Future[list[Sample]]) -> None:
        self._groups.remove(group)
        if self.working and not self._groups:
            self.working.set_result(None)

    async def _play(self, request: Request, seed: int) -> Sample:
        turns: dict[int, Trajectory] = {}
        transcripts: dict[int, Transcript] = {}
        room = self._max_tokens

        async def policy(ask: Ask) -> Answer | None:
            nonlocal room
            if ask.turn == 0:
                room = self._max_tokens
                turns.clear()
                transcripts.clear()
            context = Context.of(ask, transcripts)
            next_turn = replace(
                request,
                key=request.key._replace(serial=next(self._serials)),
                seed=seeds.of_turn(request.seed, ask.turn),
                limit=ask.limit,
                context=context,
                room=room,
            )
            turn = await self._rollout.sample_turn(next_turn)
            if (
                not len(turn.logprobs) or turn.tokens > room
            ):  # A turn beside it may have taken that.
                return None
            turns[ask.turn], transcripts[ask.turn], sampled = turn, turn.transcript, turn.transcript
            room -= turn.tokens
            read = len(context.ids) + len(sampled.prompt_ids)
            return Answer(sampled.message, sampled.finish, turn.malformed, read, len(turn.logprobs))

        try:
            ended = await self._environment.play(request.key, request.row, seed, policy)
        finally:
            self._rollout.end_episode(request.key)
        if not turns and ended.ending == "max_tokens":
            limit = f"environment.max_tokens ({self._max_tokens})"
            error = f"its prompt leaves no room in {limit} or in the policy's context"
            ended = replace(ended, error=error)
        if ended.error and self._on_error == "fail":
            raise RunError(
                f"environment: could not play {request.row.name}: {ended.error.rstrip('.')}. "
                "To go on without such episodes, set environment.on_error to drop or to a number"
            )
        return Sample.of(_joined(request, turns, ended))


def _joined(request: Request, turns: Mapping[int, Trajectory], ended: Ended) -> Trajectory:
    total = None if ended.error or not ended.rewards else sum(ended.rewards.values())
    scores = {ENVIRONMENT: Score(total, ended.error)}
    counts = {"environment": dict.fromkeys(COUNTS, 0.0) | dict(ended.counts)}
    if not turns:
        nothing = Trajectory.empty(request.key, Transcript(request.row, b""))
        dropped = Dropped("environment", str(ended.error))
        return replace(nothing, scores=scores, counts=counts, dropped=(dropped,))
    numbers = sorted(turns)
    ordered, crossing = [turns[number] for number in numbers], Counter[str]()
    for turn in ordered:
        crossing.update(turn.counts["policy"])
    crossing["noncanonical"] = min(crossing["noncanonical"], 1)
    return Trajectory(
        request.key,
        Transcript.joined({number: turn.transcript for number, turn in turns.items()}),
        np.concatenate([turn.logprobs for turn in ordered]),
        np.concatenate([turn.versions for turn in ordered]),
        counts={**counts, "policy": crossing},
        turn_rewards=() if ended.error else tuple(ended.rewards.get(n, 0.0) for n in numbers),
        scores=scores,
    )
