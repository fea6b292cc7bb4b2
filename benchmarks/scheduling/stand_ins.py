"""Roles that give made-up results, and a cluster whose workers take the time that they state."""

import asyncio
import heapq
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from actors.config import WorkersConfig
from actors.roles.rollout import LONGEST_CALL, SHORTEST_CALL
from actors.types.batches import Update, Weighted
from actors.types.score import Score
from actors.types.spans import Spans
from actors.types.trajectory import Key, ReferenceLogprobs, Request, Trajectory, Values
from actors.types.transcript import Floats, Transcript
from orchestrator.cluster.host import Host
from orchestrator.cluster.worker import Process, Worker
from orchestrator.plan.placement import colocations

# Seconds.
SYNC, SCORE, FORWARD, UPDATE, ROUND_TRIP = 0.5, 0.5, 0.2, 1.0, 0.001
SHORTEST_RESPONSE, LONGEST_RESPONSE = 2.0, 20.0
_ONE = np.zeros(1, np.float32)


def response_seconds(seed: int) -> float:
    return SHORTEST_RESPONSE + (LONGEST_RESPONSE - SHORTEST_RESPONSE) * (seed % 1000 / 999) ** 2


class StandIn:
    """It plays every role. A call of any size takes one latency, as at a server with room."""

    def __init__(self, name: str, wakes: list[str]) -> None:
        self.seconds = 0.0
        """That the last call takes."""
        self.sender = self
        self._name = name
        self._wakes = wakes
        self._running: list[tuple[float, Key, Request]] = []

    def wake(self) -> None:
        self._wakes.append(self._name)

    def empty_cache(self) -> None:
        pass

    def open(self, host: str, broadcast_to: int, on_this_device: int) -> list[None]:
        return [None] * (on_this_device + 1)

    def connect(self, channels: object) -> None:
        pass

    def send(self, version: int, everything: bool = False) -> None:
        self.seconds = SYNC

    receive = send

    def precision(self) -> str:
        return "bf16"

    def generate(self, requests: Sequence[Request], version: int) -> list[Trajectory]:
        now, running, ended = asyncio.get_running_loop().time(), self._running, []
        for request in requests:
            heapq.heappush(running, (now + response_seconds(request.seed), request.key, request))
        self.seconds = min(max(running[0][0] - now, SHORTEST_CALL), LONGEST_CALL)
        while running and running[0][0] <= now + self.seconds + 1e-9:
            _, key, request = heapq.heappop(running)
            transcript, counts = Transcript(request.row, b"a"), {"policy": {"noncanonical": 0}}
            ended.append(Trajectory(key, transcript, _ONE, np.int32([version]), counts))
        return ended

    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        self.seconds = SCORE
        return [Score(1.0)] * len(transcripts)

    def logprobs(self, transcripts: Sequence[Transcript]) -> list[Floats | ReferenceLogprobs]:
        self.seconds = FORWARD
        anchor = ReferenceLogprobs(_ONE, Spans.identity(1), {})
        return [anchor if self._name == "reference" else _ONE] * len(transcripts)

    def values(self, transcripts: Sequence[Transcript]) -> list[Values]:
        self.seconds = FORWARD
        return [Values(_ONE, {})] * len(transcripts)

    def update(self, batch: Sequence[Weighted[Trajectory]], *_: object) -> Update:
        self.seconds = UPDATE
        return Update({}, 1.0, [_ONE] * len(batch))


class TimedWorker(Worker[StandIn]):
    def __init__(self, role: str, rank: int, stand_in: StandIn) -> None:
        super().__init__(role, rank, [])
        self._host: Host[StandIn] = Host()
        self._host.role = stand_in
        self._host.start = lambda build: []  # type: ignore[method-assign]
        self._one_call = asyncio.Lock()

    async def prepare(self, log: Path, on_cpu: bool) -> None:
        self.process = Process("node", "127.0.0.1", 0, 1)

    async def use_threads(self, threads: int) -> None:
        pass

    async def ask(
        self, request: Callable[[Host[StandIn]], Any], at_least: float = 0, concurrent: bool = False
    ) -> Any:
        async with self._one_call:
            self._host.role.seconds = 0.0
            answer = request(self._host)
            await asyncio.sleep(self._host.role.seconds + ROUND_TRIP)
            return answer


class TimedCluster:
    """It has as many GPUs as the roles ask for."""

    def __init__(self, roles: Mapping[str, WorkersConfig]) -> None:
        self.colocations = colocations(roles, cluster_has_gpus=True)
        self.wakes: list[str] = []
        """The roles that took over a shared GPU, in order."""

    async def reserve(self, workers: Mapping[str, int]) -> None:
        pass

    async def spawn(self, role: str, rank: int, timeout: float) -> TimedWorker:
        return TimedWorker(role, rank, StandIn(role, self.wakes))
