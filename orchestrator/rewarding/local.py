"""Rewarders in this process, without Ray. `parley score` and `parley serve` share them."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from actors.errors import InputError, RunError
from actors.rewards import Rewarder, RewarderConfig, Score, rewarder_class
from actors.types.transcript import Transcript
from orchestrator.algorithm.rewards import RewardMix

MERGED_SAMPLES = 1024
"""Waiting requests are merged into one call until it holds this many samples."""


@dataclass(frozen=True)
class ScoredSample:
    """One sample's reward and unweighted scores. Without a reward, `error` says why."""

    reward: float | None
    rewards: dict[str, float | None]
    error: str | None = None
    fatal: bool = False
    """The failure is one that the config says to stop at, not to drop."""

    def as_json(self) -> dict[str, Any]:
        failure = {"error": self.error} if self.error else {}
        return {"reward": self.reward, "rewards": self.rewards, **failure}


@dataclass
class _Job:
    transcripts: Sequence[Transcript]
    result: asyncio.Future[list[Score]] = field(default_factory=asyncio.Future)


class Lane:
    """One rewarder on its own thread. Requests that arrive while it is busy share its next call."""

    def __init__(self, rewarder: Rewarder) -> None:
        self.rewarder = rewarder
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=f"rewards.{rewarder.name}")
        self.waiting: list[_Job] = []
        self.worker: asyncio.Task[None] | None = None

    async def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        if not transcripts:
            return []
        job = _Job(transcripts)
        self.waiting.append(job)
        if self.worker is None or self.worker.done():
            self.worker = asyncio.create_task(self._work())
        return await job.result

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)
        self.rewarder.close()

    async def _work(self) -> None:
        while self.waiting:
            jobs = [self.waiting.pop(0)]
            size = len(jobs[0].transcripts)
            while self.rewarder.independent and self.waiting and size < MERGED_SAMPLES:
                jobs.append(self.waiting.pop(0))
                size += len(jobs[-1].transcripts)
            await self._run([job for job in jobs if not job.result.cancelled()])

    async def _run(self, jobs: list[_Job]) -> None:
        batch = [transcript for job in jobs for transcript in job.transcripts]
        if not batch:
            return
        try:
            scores = await asyncio.wrap_future(self.thread.submit(self._score, batch))
        except Exception as error:
            for job in jobs:
                if len(jobs) > 1:  # One client's failure must not become another's.
                    await self._run([job])
                elif not job.result.cancelled():
                    job.result.set_exception(error)
            return
        remaining = iter(scores)
        for job in jobs:
            own = [next(remaining) for _ in job.transcripts]
            if not job.result.cancelled():
                job.result.set_result(own)

    def _score(self, batch: list[Transcript]) -> list[Score]:
        scores = self.rewarder.score(batch)
        if len(scores) != len(batch):
            name = self.rewarder.name
            raise RunError(f"rewards.{name} gave {len(scores)} scores for {len(batch)} samples")
        return scores


class Panel:
    """Every rewarder of a config, side by side. It keeps no statistics, so never normalises."""

    def __init__(self, configs: Mapping[str, RewarderConfig], lanes: Mapping[str, Lane]) -> None:
        self.mix = RewardMix(configs).without_statistics()
        self.lanes = lanes

    async def score(self, transcripts: Sequence[Transcript]) -> list[ScoredSample]:
        by_rewarder = await asyncio.gather(*(self._ask(name, transcripts) for name in self.lanes))
        return [
            self._outcome(transcript, dict(zip(self.lanes, scores, strict=True)))
            for transcript, *scores in zip(transcripts, *by_rewarder, strict=True)
        ]

    async def _ask(self, name: str, transcripts: Sequence[Transcript]) -> list[Score]:
        chosen = {i: each for i, each in enumerate(transcripts) if self.mix.applies(name, each.row)}
        scores = dict(zip(chosen, await self.lanes[name].score([*chosen.values()]), strict=True))
        return [scores.get(i, Score()) for i in range(len(transcripts))]

    def _outcome(self, transcript: Transcript, scores: Mapping[str, Score]) -> ScoredSample:
        try:
            alone = {name: [score] for name, score in scores.items()}
            mixed = self.mix.combine([transcript], alone)
        except RunError as error:
            return ScoredSample(None, {}, str(error), fatal=True)
        reasons = [f"rewards.{name}: {each.error}" for name, each in scores.items() if each.error]
        if mixed.total[0] is None:
            return ScoredSample(None, mixed.parts[0], "; ".join(reasons) or "a score is not finite")
        return ScoredSample(mixed.total[0], mixed.parts[0])


@contextlib.contextmanager
def open_panel(
    configs: Mapping[str, RewarderConfig], columns: Collection[str] | None = None
) -> Iterator[Panel]:
    """Check every rewarder, against the data's `columns` if known. Then load one worker of each."""
    if not configs:
        raise InputError("rewards: there are none. Add one, such as {kind: rule, function: length}")
    classes = {name: rewarder_class(config.kind) for name, config in configs.items()}
    problems = [
        each for name in configs for each in classes[name].check(name, configs[name], columns)
    ]
    if problems:
        raise InputError("\n".join(problems))
    with contextlib.ExitStack() as stack:
        lanes = {}
        for name, config in configs.items():
            lanes[name] = Lane(classes[name](name, config.standalone()))
            stack.callback(lanes[name].close)
        yield Panel(configs, lanes)
