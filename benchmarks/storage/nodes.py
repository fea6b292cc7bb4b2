"""Two Ray nodes that share no folder lose power and their disks. New ones finish the run.

Each node has a mount namespace, which takes root, with its own home, run.dir, TMPDIR and /dev/shm.
"""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from actors.hub.publishing import copy_tree
from actors.storage import Uri
from benchmarks.storage.bucket import compare, serving
from orchestrator.checkpoint.store import Checkpoints
from parley import Client
from tests.jobs.cluster import HEAD, WORKERS, Cluster, until
from tests.runs import InProcess, Run, tiny_settings

STEPS, LOST_AFTER = 20, 4
TOKEN = secrets.token_hex(32)
"""For both clusters, since a client reads it once."""
OWN_DISK = """
mount -t tmpfs none "$HOME" && mount -t tmpfs none /dev/shm && cd "$HOME" &&
echo {} > ray_bootstrap_config.yaml && exec "$@"
"""


@contextmanager
def two_nodes(home: Path) -> Iterator[Cluster]:
    cluster = Cluster(home, WORKERS[:1], ["unshare", "--mount", "sh", "-c", OWN_DISK, "node"])
    cluster.environment |= {"TMPDIR": str(home), "HF_ASSETS_CACHE": str(home / "models")}
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=TOKEN)
    cluster.environment["RAY_AUTH_TOKEN"] = TOKEN
    try:
        cluster.mend()
        yield cluster
    finally:
        cluster.kill(*cluster.nodes)


def policy_nodes(run_dir: Path) -> list[str]:
    path = run_dir / "workers.json"
    workers = json.loads(path.read_text()) if path.exists() else []
    return [worker["node"] for worker in workers if worker["role"] == "policy"]


def train(home: Path, run: Run, checkpoints: Checkpoints, last: int, *overrides: str) -> None:
    """Until step `last` is saved. Then the nodes and all that they held are gone."""
    with two_nodes(home) as cluster:
        client = Client(cluster.address)
        job = client.submit(run.config, overrides).job

        def failure() -> str | None:
            return "".join(client.logs(job)) if client.status(job).state == "failed" else None

        seen = {node: Path(f"/proc/{p.pid}/root{run.dir}") for node, p in cluster.nodes.items()}
        nodes = until(lambda: policy_nodes(seen[HEAD]), failure, pause=0.5)
        assert not seen[WORKERS[0]].exists()
        assert set(nodes) == set(cluster.nodes)
        until(lambda: max(checkpoints.steps(), default=0) >= last, failure, pause=0.5)
        if last == STEPS:
            assert client.wait(job).state == "succeeded", failure()
    print(f"{len(nodes)} ranks, on {', '.join(nodes)}, saved step {checkpoints.steps()[-1]}")


def main() -> None:
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # Ray's sockets need a short path.
        tempfile.TemporaryDirectory() as keys,
        serving(Path(keys)) as s3,
    ):
        home, changes = Path(folder), {"run": {"steps": STEPS}, "algorithm": {"kl_coef": 0.0}}
        undisturbed = InProcess(tiny_settings(home / "undisturbed", **changes))
        settings = tiny_settings(home, checkpoint={"uri": f"{s3.uri}/run", "every": 2}, **changes)
        for role in ("policy", "critic"):
            copy_tree(Path(settings[role]["model"]), Uri(f"{s3.uri}/{role}"))
            settings[role]["model"] = f"{s3.uri}/{role}"
        run, checkpoints = Run(settings), Checkpoints(Uri(f"{s3.uri}/run"))
        first = ("policy.workers=2", "policy.cpus=0.6", "policy.zero_stage=3")
        train(home, run, checkpoints, LOST_AFTER, *first)
        assert checkpoints.steps()[-1] < STEPS
        second = ("policy.workers=3", "policy.cpus=0.4", "policy.zero_stage=2")
        train(home, run, checkpoints, STEPS, *second)
        compare(s3, undisturbed.finish())


if __name__ == "__main__":
    main()
