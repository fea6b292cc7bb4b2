"""PPO steps on the stand-ins."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.scheduling.stand_ins import (
    EVEN,
    FORWARD,
    LOG_NORMAL,
    SCORE,
    SYNC,
    UPDATE,
    TimedCluster,
    Workload,
)
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Site
from orchestrator.config.schema import TrainConfig
from orchestrator.config.typed import build
from orchestrator.data import load_prompts
from orchestrator.stages.ppo import PPO
from orchestrator.stages.roles import Roles
from orchestrator.stages.stage import StepResult
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.journal import Journal

PROMPTS_AN_ENGINE, SAMPLES, MINIBATCHES = 8, 4, 4
FILLING = 5


class Simulated(NamedTuple):
    seconds: float
    critical_path: float
    """The sync, the longest response, one score, and the policy's passes, each after the other."""
    wakes: list[str]


class RanAhead(NamedTuple):
    share: float
    """Of the throughput that the engines, which are the busiest role, would have alone."""
    lengths: list[list[float]]
    """The seconds that the responses of each step took."""
    oldest: int


@asynccontextmanager
async def started(
    folder: Path,
    engines: int,
    workload: Workload = EVEN,
    shared: Collection[str] = (),
    steps: int = 100,
    **algorithm: Any,
) -> AsyncIterator[tuple[PPO, Fleet, TimedCluster]]:
    """The `shared` roles are colocated, and each other has its own GPU."""

    def placed(role: str) -> dict[str, Any]:
        return {"group": "shared"} if role in shared else {}

    (path := folder / "prompts.txt").write_text("".join(f"{n}\n" for n in range(1000)))
    prompts, count = load_prompts(str(path)), PROMPTS_AN_ENGINE * engines
    settings = {
        "run": {"dir": str(folder / "run"), "steps": steps, "inspected_samples": 0},
        "data": {"train": str(path), "prompts_per_step": count, "samples_per_prompt": SAMPLES},
        "policy": {"model": "none", **placed("policy")},
        "rollout": {"workers": engines, **placed("rollout")},
        "reference": placed("reference"),
        "critic": placed("critic"),
        "rewards": {
            "remote": {"kind": "http", "url": "http://127.0.0.1/never-called"},
            "model": {"kind": "model", "model": "none", **placed("rewards.model")},
        },
        "algorithm": {"minibatches": MINIBATCHES, **algorithm},
    }
    config = build(TrainConfig, settings)
    with RunFolder.open(config.run.dir) as run:
        journal, cluster = Journal(run, config), TimedCluster(config.roles(), workload)
        site = Site(cluster, journal, journal.timeline, journal.logs, run.mark, max_retries=3)
        fleet = Fleet(site, {name: role.workers for name, role in config.roles().items()})
        ppo = PPO(config, Roles.of(config, fleet, "", 1, print, print), prompts, None, journal)
        await fleet.start()
        try:
            yield ppo, fleet, cluster
        finally:
            ppo.abandon()


async def simulate(
    folder: Path, engines: int, steps: int = 1, shared: Collection[str] = ()
) -> Simulated:
    """The last of some on-policy steps."""
    clock = asyncio.get_running_loop().time
    async with started(folder, engines, shared=shared) as (ppo, _, cluster):
        for step in range(1, steps + 1):
            began, cluster.wakes[:] = clock(), []
            longest = max(_lengths(await ppo.step(step)))
        path_seconds = SYNC + longest + SCORE + FORWARD + MINIBATCHES * UPDATE
        return Simulated(clock() - began, path_seconds, cluster.wakes)


async def run_ahead(folder: Path, engines: int, staleness: int, steps: int) -> RanAhead:
    """On log-normal lengths. The first steps, which fill the pipeline, are not timed.

    No response is thrown away, so all that the engines write counts.
    """
    clock, results, marks = asyncio.get_running_loop().time, [], []
    async with started(folder, engines, LOG_NORMAL, max_staleness=staleness) as (ppo, _, cluster):
        for step in range(1, steps + 1):
            results.append(await ppo.step(step))
            marks.append((clock(), sum(each.engine.written for each in cluster.stand_ins)))
    (began, before), (ended, after) = marks[FILLING - 1], marks[-1]
    share = (after - before) / (engines * LOG_NORMAL.slots * (ended - began))
    oldest = max(result.metrics["rollout/staleness"] for result in results)
    return RanAhead(share, list(map(_lengths, results)), int(oldest))


def _lengths(result: StepResult) -> list[float]:
    return [each.counts["policy"]["took"] for each in result.trained]
