"""How long `parley set` takes for a job on a cluster, from the command's start to its end."""

import os
import signal
import tempfile
import time
from pathlib import Path

from parley import Client
from tests.jobs.cluster import Cluster, await_deletions, until
from tests.runs import Run, parley, tiny_settings
from tests.servers import RewardServer

SWAPS = 3


def timed(what: str, *arguments: object, status: int = 0) -> None:
    began = time.monotonic()
    parley("set", *arguments, status=status)
    print(f"{what}: {time.monotonic() - began:.1f} s", flush=True)


def measure(home: Path, cluster: Cluster, server: RewardServer) -> None:
    settings = tiny_settings(
        home / "job",
        run={"steps": 100_000},
        data={"samples_per_prompt": 2},
        policy={"workers": 2, "cpus": 0.6, "lr": (lr := 1e-4)},  # So each has a node.
        algorithm={"advantage": "grpo", "kl_coef": 0},
    )
    run, client = Run(settings), Client(cluster.address)
    job = client.submit(run.config).job
    until(lambda: run.lines("metrics"), lambda: client._api.status(job).ended and client.logs(job))
    trainers = run.workers("policy")

    http = f"rewards.letters={{kind: http, url: '{server.url}/score'}}"
    rule = f"rewards.letters={{kind: rule, function: '{home}/job/rules.py:letters'}}"
    for swap in range(SWAPS):
        if swap:
            timed("back to the rule, by the folder", run.dir, rule)
        timed(
            "to HTTP, and half the rate, by the job's id", job, http, f"policy.lr={(lr := lr / 2)}"
        )
    (broken := home / "broken.py").write_text("def rule(prompt, response): return 1 / 0")
    timed(
        "a broken rule, refused",
        job,
        f"rewards.new={{kind: rule, function: '{broken}:rule'}}",
        status=2,
    )
    print("trainers' nodes:", *(each["node"] for each in trainers))
    print("their process ids are unchanged:", run.workers("policy") == trainers)
    print(f"a step takes {sorted(run.column('time/step'))[len(run.lines('metrics')) // 2]:.1f} s")

    os.kill(trainers[1]["pid"], signal.SIGKILL)
    [back] = until(lambda: [e["step"] for e in run.lines("events") if e["kind"] == "recovery"])
    server.requests.clear()
    until(lambda: len(run.lines("metrics")) > back + 1)
    holds = run.column("policy/lr")[-1] == lr and bool(server.requests)
    print("after a trainer is killed, the rate and the rewarder hold:", holds)
    await_deletions()


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="jobs-", dir="/tmp") as home, RewardServer() as server:
        cluster = Cluster(Path(home))
        try:
            cluster.mend()
            os.environ.update(RAY_AUTH_TOKEN=cluster.token, RAY_API_SERVER_ADDRESS=cluster.address)
            measure(Path(home), cluster, server)
        finally:
            cluster.kill(*cluster.nodes)


if __name__ == "__main__":
    main()
