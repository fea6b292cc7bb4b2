"""Roles that give made-up results, and a cluster whose workers take the time that they state."""

import asyncio
import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from actors.config import WorkersConfig
from actors.rewards.streaming import POLL_SECONDS, Batch, Exchange
from actors.roles.rollout import LONGEST_CALL, SHORTEST_CALL
from actors.types.batches import Update, Weighted
from actors.types.held import Held
from actors.types.score import Score
from actors.types.spans import Spans
from actors.types.trajectory import Key, ReferenceLogprobs, Request, Trajectory, Values
from actors.types.transcript import Floats, Transcript
from orchestrator.cluster.host import Host
from orchestrator.cluster.worker import Process, Worker
from orchestrator.plan.placement import colocations

# Seconds.
SYNC, SCORE, FORWARD, UPDATE, ROUND_TRIP = 0.5, 0.5, 0.2, 1.0, 0.001
_TWO = np.zeros(2, np.float32)


@dataclass(frozen=True)
class Workload:
    """How long responses take, and how many of them an engine writes at once."""

    seconds: Callable[[int], float]
    """Of the response with this seed."""
    slots: float = math.inf
    rereading: float = 0.0
    """What new weights cost an engine for each second of the responses under way."""


EVEN = Workload(lambda seed: 2 + 18 * (seed % 1000 / 999) ** 2)
# At 50 tokens a second: a median of 500 tokens, and at most 8,192. An engine reads 25,000 a second.
LOG_NORMAL = Workload(
    lambda seed: min(10 * math.exp(NormalDist().inv_cdf((seed % 99_991 + 0.5) / 99_991)), 163.84),
    slots=8,
    rereading=0.002,
)


class Engine:
    """Its clock runs only while it is called."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._clock = self._ended = 0.0
        self._waiting: list[tuple[Key, Request]] = []
        self._running: list[tuple[float, float, int, Key, Request]] = []
        """Each with its end, its start and its first version."""

    @property
    def written(self) -> float:
        """The seconds of all responses so far, ended or not."""
        return self._ended + self._under_way()

    def _under_way(self) -> float:
        return sum(self._clock - each[1] for each in self._running)

    def reread(self) -> float:
        return self._workload.rereading * self._under_way()

    def work(self, requests: Sequence[Request], version: int) -> tuple[list[Trajectory], float]:
        for request in requests:
            heapq.heappush(self._waiting, (request.key, request))
        began, running, ended = self._clock, self._running, list[Trajectory]()
        while True:
            while self._waiting and len(running) < self._workload.slots:
                _, request = heapq.heappop(self._waiting)
                end = self._clock + self._workload.seconds(request.seed)
                heapq.heappush(running, (end, self._clock, version, request.key, request))
            limit = began + (SHORTEST_CALL if ended else LONGEST_CALL)
            if not running or running[0][0] > limit:
                self._clock = max(self._clock, limit) if running else self._clock
                return ended, self._clock - began
            self._clock, start, first, key, request = heapq.heappop(running)
            self._ended += self._clock - start
            counts = {"policy": {"noncanonical": 0, "took": self._workload.seconds(request.seed)}}
            transcript = Transcript(request.row, b"a", action_ids=np.int32([0, 0]))
            ended.append(Trajectory(key, transcript, _TWO, np.int32([first, version]), counts))


class StandIn:
    """It plays every role. A call of any size takes one latency, as at a server with room."""

    def __init__(self, name: str, wakes: list[str], workload: Workload) -> None:
        self.seconds = 0.0
        """That the last call takes."""
        self.sender = self
        self._name = name
        self._wakes = wakes
        self._scoring: dict[Key, float] = {}
        self.engine = Engine(workload)

    def exchange(self, epoch: int, samples: Batch, others_idle: bool) -> Exchange:
        now = asyncio.get_running_loop().time()
        self._scoring |= dict.fromkeys(samples, now + SCORE)
        self.seconds = min(max(max(self._scoring.values()) - now, 0), POLL_SECONDS)
        ended = [key for key, end in self._scoring.items() if end <= now + self.seconds + 1e-9]
        for key in ended:
            del self._scoring[key]
        return Exchange(dict.fromkeys(ended, Score(1.0)))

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

    def receive(self, version: int, resume: bool) -> None:
        self.seconds = SYNC + self.engine.reread()

    def read(self, share: Held[Any]) -> Any:
        return share.get()

    def precision(self) -> str:
        return "bf16"

    def generate(self, requests: Sequence[Request], version: int) -> list[Trajectory]:
        ended, self.seconds = self.engine.work(requests, version)
        return ended

    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        self.seconds = SCORE
        return [Score(1.0)] * len(transcripts)

    def logprobs(self, transcripts: Sequence[Transcript]) -> list[Floats | ReferenceLogprobs]:
        self.seconds = FORWARD
        anchor = ReferenceLogprobs(_TWO, Spans.identity(2), {})
        return [anchor if self._name == "reference" else _TWO] * len(transcripts)

    def values(self, transcripts: Sequence[Transcript]) -> list[Values]:
        self.seconds = FORWARD
        return [Values(_TWO, {})] * len(transcripts)

    def update(self, batch: Sequence[Weighted[Trajectory]], *_: object) -> Update[Floats]:
        self.seconds = UPDATE
        return Update({}, 1.0, [_TWO] * len(batch))


class TimedWorker(Worker[StandIn]):
    def __init__(self, role: str, rank: int, stand_in: StandIn) -> None:
        super().__init__(role, rank, [])
        self._host: Host[StandIn] = Host()
        self._host.role = stand_in
        self._host.preload = lambda modules: None  # type: ignore[method-assign]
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
            if self.loss:
                raise self.loss
            return answer


class TimedCluster:
    """It has as many GPUs as the roles ask for."""

    def __init__(self, roles: Mapping[str, WorkersConfig], workload: Workload) -> None:
        self._workload = workload
        self.colocations = colocations(roles, cluster_has_gpus=True)
        self.stand_ins: list[StandIn] = []
        self.wakes: list[str] = []
        """The roles that took over a shared GPU, in order."""

    def admit(self, role: str, config: WorkersConfig) -> None:
        raise NotImplementedError

    async def reserve(self, workers: Mapping[str, int]) -> None:
        pass

    async def spawn(self, role: str, rank: int, timeout: float) -> TimedWorker:
        self.stand_ins.append(StandIn(role, self.wakes, self._workload))
        return TimedWorker(role, rank, self.stand_ins[-1])
