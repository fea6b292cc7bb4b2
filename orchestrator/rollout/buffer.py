"""The groups that were admitted, and that no finished step has trained on.

They stand in a line, in data order. A step takes the next `prompts_per_step` that were not filtered
out, and waits for them: taking whichever end first would favour short responses. A group starts
once its place is within `max_staleness` steps of the engines' weights. Filtering only moves groups
forward, so the bound holds.
"""

import asyncio
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

from actors.types.sample import Sample
from actors.types.trajectory import Key
from actors.types.transcript import Row
from orchestrator.algorithm import seeds
from orchestrator.algorithm.staleness import in_lockstep
from orchestrator.cluster.tasks import succeeded
from orchestrator.cluster.trainers import Rollback
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples
from orchestrator.rollout.pipeline import PendingGroup, Pipeline, joined


class Buffer:
    def __init__(self, pipeline: Pipeline, prompts: Examples[Row], config: TrainConfig) -> None:
        self.pipeline = pipeline
        self._prompts = prompts
        self._config = config
        self._lockstep = in_lockstep(config.algorithm)
        self._keeps_samples = self._lockstep and config.algorithm.max_staleness > 0
        """A resume could not sample the next step as this run has, since the weights are gone."""
        self._changed = asyncio.Event()
        self._awaited: PendingGroup | None = None
        self._line: list[PendingGroup] = []
        self._finished = 0
        self._cursor = 0
        """How many rows the finished steps took."""
        self._restored = 0
        """The size of a next step that was sampled before a resume."""
        self._unused = Key(1, 0, 0)

    async def ready_for_weights(self) -> None:
        """In lockstep, all that was admitted is first sampled with the old ones."""
        if self._lockstep and self._line:
            await asyncio.wait([group.sampled for group in self._line])

    async def update_weights(self, version: int) -> None:
        await self.ready_for_weights()
        await self.pipeline.rollout.update_weights(version)

    async def sampled(self) -> list[Sample]:
        """The next step's samples, as the engines made them. The engines run further ahead.

        Under `drop_ties` only scores can tell which those are. The `tied` ones come along.
        """
        self._admit()
        if not self._config.algorithm.drop_ties:
            return await joined(group.sampled for group in self._next())
        while pending := [group for group in self._next() if not group.scored.done()]:
            self._awaited = pending[-1]
            self._changed.clear()
            await self._changed.wait()
            await joined(group.scored for group in self._next() if _failed(group))
            self._admit()
        return await self.scored()

    async def scored(self) -> list[Sample]:
        """The same samples, with their scores and the reference's log-probs."""
        return await joined(group.scored for group in self._next())

    def finish(self) -> None:
        taken = len(self._next())
        self._finished, self._cursor = self._finished + 1, self._cursor + taken
        self._line, self._restored = self._line[taken:], 0

    async def state(self) -> dict[str, Any]:
        """Finished steps took the rows up to the cursor, so a resume admits all others again.

        Those `in_flight` are groups of `Sample`s, which a checkpoint stores apart.
        """
        pending = self._next() if self._keeps_samples else []
        found = await asyncio.gather(*(group.sampled for group in pending), return_exceptions=True)
        for each in found:
            if isinstance(each, Rollback):
                raise each
        # After any other failure, a resume samples the step anew.
        whole = [group for group in found if isinstance(group, list)]
        stale = whole == found and any(
            each.actions and each.version < self._finished for each in chain(*whole)
        )
        return {"cursor": self._cursor, "in_flight": whole if stale else None}

    def reconfigure(self, pipeline: Pipeline, config: TrainConfig) -> None:
        self.pipeline, self._config = pipeline, config

    def abandon(self) -> None:
        """Stop all work. Only a next step whose samples are all there stays, for `state`."""
        self.pipeline.clear()
        for group in self._line:
            group.scored.cancel()
        kept = self._next()
        self._line = kept if all(succeeded(group.sampled) for group in kept) else []

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self._finished, self._cursor = step, state.get("cursor", 0)
        in_flight = state.get("in_flight") if self._keeps_samples else None
        self._line = [self.pipeline.resume(group) for group in in_flight or ()]
        self._restored = len(self._line)
        self._unused = Key(step + 1, self._restored, 0)

    def _next(self) -> list[PendingGroup]:
        return self._line[: self._extent(0)[0]]

    def _extent(self, start: int) -> tuple[int, int]:
        """Of the step that begins at this place in the line: its end, and the groups it lacks.

        A group counts as kept until it is known to have tied.
        """
        wanted = (not start and self._restored) or self._config.data.prompts_per_step
        end, limit = start, start + wanted * self._config.algorithm.max_tie_rounds
        while wanted and end < min(limit, len(self._line)):
            wanted -= not self._line[end].tied
            end += 1
        return end, min(wanted, limit - end)

    def _admit(self) -> None:
        """Start all groups that may start. The engines hold the last finished step's weights."""
        first, start = self._finished + 1, 0
        # Kept samples go beyond the last step, so that an extended run equals an unbroken one.
        last = max(self._config.run.steps, first) + self._keeps_samples
        for step in range(first, min(first + self._config.algorithm.max_staleness, last) + 1):
            end, lacking = self._extent(start)
            if lacking:
                self._start(step, lacking)
            start = end + lacking

    def _start(self, step: int, count: int) -> None:
        data, run, drop_ties = self._config.data, self._config.run, self._config.algorithm.drop_ties
        cursor = self._cursor + len(self._line)
        # A draw is shuffled within itself, and filtering may end a step anywhere.
        size = 1 if drop_ties else count
        rows = [
            row
            for place in range(cursor, cursor + count, size)
            for row in self._prompts.batch(step, size, run.seed, data.shuffle, place)
        ]
        key = max(self._unused, Key(step, 0, 0))
        self._unused = key._replace(group=key.group + count)
        for requests in seeds.requests(
            rows, data.samples_per_prompt, run.seed, key.step, key.group
        ):
            group = self.pipeline.start(requests, score=step <= run.steps, drop_ties=drop_ties)
            group.scored.add_done_callback(partial(self._notice, group))
            self._line.append(group)

    def _notice(self, group: PendingGroup, _: object) -> None:
        """Looking over the whole line is too slow to be done for every group that ends."""
        if group.tied or group is self._awaited or _failed(group):
            self._changed.set()


def _failed(group: PendingGroup) -> bool:
    return group.scored.done() and not succeeded(group.scored)
