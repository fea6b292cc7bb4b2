"""The driver's CPU seconds and peak memory in a PPO step, with a critic and four minibatches."""

import argparse
import json
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.driver.stand_ins import StandIn
from orchestrator.cluster.connect import connect
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Site
from orchestrator.cluster.worker import Cluster
from orchestrator.config.schema import TrainConfig
from orchestrator.config.typed import build
from orchestrator.data import load_prompts
from orchestrator.stages.ppo import PPO
from orchestrator.stages.roles import Roles
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.journal import Journal

GROUP = 8


def settings(folder: Path, given: argparse.Namespace) -> dict[str, Any]:
    """No role waits for another's cores, so the scorers take groups as they end."""
    rows = (json.dumps({"prompt": f"{n} " + "word " * 200}) + "\n" for n in range(given.samples))
    (path := folder / "prompts.jsonl").write_text("".join(rows))
    prompts, own = given.samples // GROUP, {"gpus": 0, "cpus": 1}
    scorer = {"micro_batch_tokens": given.micro_batch_tokens, **own}
    return {
        "run": {"dir": str(folder / "run"), "steps": given.steps},
        "data": {"train": str(path), "prompts_per_step": prompts, "samples_per_prompt": GROUP},
        "policy": {"model": "none", "workers": given.ranks, **own},
        "rollout": {"workers": given.engines, "max_new_tokens": given.tokens, **own},
        "reference": scorer,
        "critic": own,
        "rewards": {"model": {"kind": "model", "model": "none", **scorer}},
        "algorithm": {"minibatches": 4},
    }


def megabytes(figure: str) -> float:
    """Of this process, the pages of the object store that it has touched included."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{figure}:\s*(\d+)", status)[0]) * 1024 / 1e6


async def measure(config: TrainConfig, cluster: Cluster, given: argparse.Namespace) -> None:
    with RunFolder.open(config.run.dir) as run:
        journal = Journal(run, config)
        site = Site(cluster, journal, journal.timeline, journal.logs, run.mark, max_retries=0)
        fleet = Fleet(site, {name: role.workers for name, role in config.roles().items()})
        roles, prompts = Roles.of(config, fleet, "", 1, print, print), config.data.train
        ppo = PPO(config, roles, load_prompts(prompts), None, journal)
        for name, group in fleet.groups.items():
            stand_in = partial(StandIn, name, given.tokens, given.ends_a_call)
            group._build, group._imports = lambda *_, make=stand_in: make(), ()
        await fleet.start()
        idle = megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # The peak counts from here.
        for step in range(1, given.steps + 1):
            began, spent = time.perf_counter(), time.process_time()
            result = await ppo.step(step)
            journal.stepped(
                step, {**result.metrics, "time/step": 0}, result.samples, result.inspected
            )
            del result
            await ppo.state()
            print(
                f"step {step}: {time.process_time() - spent:.2f} s of CPU in all the driver's "
                f"threads, peak {megabytes('VmHWM') - idle:.0f} MB above idle ({idle:.0f} MB), "
                f"of which {megabytes('RssShmem'):.0f} MB are pages of the object store, "
                f"{time.perf_counter() - began:.1f} s on the clock"
            )
        fleet.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--engines", type=int, default=4)
    parser.add_argument("--ranks", type=int, default=2, help="of the policy")
    parser.add_argument("--ends-a-call", type=int, default=128, help="responses, at an engine")
    parser.add_argument("--micro-batch-tokens", type=int, default=32768, help="of the scorers")
    arguments = parser.parse_args()
    store = max(128 * arguments.samples * arguments.tokens, 2**30)
    with (
        tempfile.TemporaryDirectory() as scratch,
        connect(None, num_cpus=arguments.engines + arguments.ranks + 3, object_store_memory=store),
    ):
        from orchestrator.cluster.ray_cluster import RayCluster

        chosen = build(TrainConfig, settings(Path(scratch), arguments))
        workers = RayCluster(chosen.roles(), None)
        workers.run(measure(chosen, workers, arguments))
