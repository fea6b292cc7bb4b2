"""The groups that were admitted, and that no finished step has trained on."""

import asyncio
from collections.abc import Mapping
from typing import Any

from actors.types.trajectory import Key, Trajectory
from actors.types.transcript import Row
from orchestrator.algorithm import seeds
from orchestrator.cluster.trainers import Rollback
from orchestrator.config.data import DataConfig
from orchestrator.config.schema import RunConfig
from orchestrator.data import Examples
from orchestrator.rollout.pipeline import PendingGroup, Pipeline, joined
from orchestrator.rollout.stored import from_json, to_json


class Buffer:
    def __init__(
        self,
        pipeline: Pipeline,
        prompts: Examples[Row],
        data: DataConfig,
        run: RunConfig,
        max_staleness: int,
    ) -> None:
        self._pipeline = pipeline
        self._prompts = prompts
        self._data = data
        self._run = run
        self._max_staleness = max_staleness
        self._groups: dict[int, list[PendingGroup]] = {}
        """By the step that trains on them."""
        self._finished = 0
        self._cursor = 0
        """How many prompts the finished steps took."""

    async def sampled(self, step: int) -> list[Trajectory]:
        """The step's trajectories, as the engines made them. The engines then run ahead."""
        self._admit(step)
        trajectories = await joined(group.sampled for group in self._groups[step])
        if self._max_staleness:
            # After the last step too, so that an extended run equals one that never paused.
            self._admit(step + 1)
        return trajectories

    async def scored(self, step: int) -> list[Trajectory]:
        """The same trajectories, with their scores and the reference's log-probs."""
        return await joined(group.scored for group in self._groups[step])

    def finish(self, step: int) -> None:
        self._finished = step
        self._cursor += len(self._groups.pop(step))

    async def state(self) -> dict[str, Any]:
        """The next step's samples are part of it if their weights are gone. Scoring is redone."""
        pending = self._groups.get(self._finished + 1, [])
        found = await asyncio.gather(*(group.sampled for group in pending), return_exceptions=True)
        for each in found:
            if isinstance(each, Rollback):
                raise each
        # After any other failure, a resume samples the step anew.
        stale = [g for g in found if isinstance(g, list) and g[0].version < self._finished]
        stored = [list(map(to_json, group)) for group in stale] if stale == found else []
        return {"cursor": self._cursor, "in_flight": stored or None}

    def abandon(self) -> None:
        """Stop all work. Only a step whose samples are all there stays, for `state`."""
        self._pipeline.clear()
        self._groups = {
            step: groups
            for step, groups in self._groups.items()
            if not any(g.sampled.cancelled() or g.sampled.exception() for g in groups)
        }

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self._finished, self._cursor, self._groups = step, state.get("cursor", 0), {}
        for group, stored in enumerate(state.get("in_flight") or ()):
            trajectories = [from_json(Key(step + 1, group, n), s) for n, s in enumerate(stored)]
            self._groups.setdefault(step + 1, []).append(self._pipeline.resume(trajectories))

    def _admit(self, step: int) -> None:
        if step in self._groups:
            return
        data, seed = self._data, self._run.seed
        cursor = self._cursor + sum(map(len, self._groups.values()))
        rows = self._prompts.batch(step, data.prompts_per_step, seed, data.shuffle, cursor)
        self._groups[step] = [
            self._pipeline.start(requests, score=step <= self._run.steps)
            for requests in seeds.requests(rows, data.samples_per_prompt, seed, step)
        ]
