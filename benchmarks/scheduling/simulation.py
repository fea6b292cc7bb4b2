"""Synchronous PPO steps on the stand-ins."""

import asyncio
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.scheduling import stand_ins
from benchmarks.scheduling.stand_ins import FORWARD, SCORE, SYNC, UPDATE, TimedCluster
from orchestrator.algorithm import seeds
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Site
from orchestrator.config.schema import TrainConfig
from orchestrator.config.typed import build
from orchestrator.data import load_prompts
from orchestrator.stages.ppo import PPO
from orchestrator.stages.roles import Roles
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.journal import Journal

PROMPTS_AN_ENGINE, SAMPLES, MINIBATCHES = 8, 4, 4


class Simulated(NamedTuple):
    seconds: float
    critical_path: float
    """The sync, the longest response, one score, and the policy's passes, each after the other."""
    wakes: list[str]


async def simulate(
    folder: Path, engines: int, steps: int = 1, shared: Collection[str] = ()
) -> Simulated:
    """The last of the steps. The `shared` roles are colocated, and each other has its own GPU."""

    def placed(role: str) -> dict[str, Any]:
        return {"group": "shared"} if role in shared else {}

    (path := folder / "prompts.txt").write_text("a prompt\n")
    prompts, count = load_prompts(str(path)), PROMPTS_AN_ENGINE * engines
    settings = {
        "run": {"dir": str(folder / "run")},
        "data": {"train": str(path), "prompts_per_step": count, "samples_per_prompt": SAMPLES},
        "policy": {"model": "none", **placed("policy")},
        "rollout": {"workers": engines, **placed("rollout")},
        "reference": placed("reference"),
        "critic": placed("critic"),
        "rewards": {
            "remote": {"kind": "http", "url": "http://127.0.0.1/never-called"},
            "model": {"kind": "model", "model": "none", **placed("rewards.model")},
        },
        "algorithm": {"minibatches": MINIBATCHES},
    }
    config = build(TrainConfig, settings)
    with RunFolder.open(config.run.dir) as run:
        journal, cluster = Journal(run, config), TimedCluster(config.roles())
        site = Site(cluster, journal, journal.timeline, journal.logs, run.mark, max_retries=0)
        fleet = Fleet(site, {name: role.workers for name, role in config.roles().items()})
        ppo = PPO(config, Roles.of(config, fleet, "", 1, print), prompts, None, journal)
        await fleet.start()
        clock = asyncio.get_running_loop().time
        for step in range(1, steps + 1):
            began, cluster.wakes[:] = clock(), []
            await ppo.step(step)
        seconds = clock() - began
    groups = seeds.requests([*prompts] * count, SAMPLES, config.run.seed, steps)
    longest = max(stand_ins.response_seconds(r.seed) for group in groups for r in group)
    path_seconds = SYNC + longest + SCORE + FORWARD + MINIBATCHES * UPDATE
    return Simulated(seconds, path_seconds, cluster.wakes)
