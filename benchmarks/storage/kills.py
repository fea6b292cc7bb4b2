"""Kill `parley train` at random points of its uploads, and take its run.dir away each time."""

import argparse
import multiprocessing
import random
import re
import shutil
import signal
import tempfile
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

from werkzeug.wrappers import Request

from actors.storage import Uri, objects
from actors.training import slice_file
from benchmarks.storage.bucket import compare, serving
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from tests.runs import InProcess, tiny_settings
from tests.s3 import S3Server
from tests.tiny import tiny_model

UPLOADS, REMOVALS = 44, 12
"""About as many requests as upload two checkpoints with the run's records, and as remove one."""
MOMENTS = ("before", "in the middle of", "after")


class Killer:
    """Kills a process at one moment of its nth request with one of these methods."""

    def __init__(
        self, s3: S3Server, victim: BaseProcess, methods: str, nth: int, moment: str
    ) -> None:
        self.committed = 0
        """The last step whose manifest the server has taken."""
        self.kind = ""
        self._victim, self._methods, self._left, self._moment = victim, methods, nth, moment
        self._doomed: Request | None = None
        s3.fault, s3.changed = self._arrives, self._applied

    def _arrives(self, request: Request) -> tuple[int, str] | None:
        if request.method not in self._methods or re.search(r"/\.(probe|driver)", request.path):
            return None
        self._left -= 1
        if self._left == 0:
            self._doomed, self.kind = request, _kind(request)
            if self._moment == "in the middle of":
                request.stream.read((request.content_length or 0) // 2)
            if self._moment != "after":
                self._victim.kill()
                return 500, "InternalError"
        return None

    def _applied(self, request: Request) -> None:
        found = re.search(r"step-(\d+).*/manifest.json", request.path)
        if found and request.method == "PUT":
            self.committed = int(found[1])
        if request is self._doomed:
            self._victim.kill()


def _kind(request: Request) -> str:
    if request.method == "DELETE":
        return "removal"
    if request.path.endswith(".safetensors"):
        return "tensors, in parts" if request.args else "tensors"
    return "state or manifest" if "/checkpoints/" in request.path else "records"


def train(run: InProcess, *overrides: str) -> None:
    objects.PART = 5 * 2**20  # The least that S3 takes, so that a small model has several parts.
    run.finish(*overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=24, help="during uploads")
    parser.add_argument("--removals", type=int, default=6, help="more, as old checkpoints go")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, kinds, newest = random.Random(args.seed), Counter[str](), 0
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["orchestrator.launch", "actors.roles.policy", "s3fs", "benchmarks.storage.bucket"]
    )
    with tempfile.TemporaryDirectory() as scratch, serving(Path(scratch)) as s3:
        changes = {
            "run": {"steps": args.kills + args.removals + 2},
            "policy": {"model": tiny_model("llama", "bpe", intermediate_size=8192)},
            "algorithm": {"kl_coef": 0.0},
            "checkpoint": {"every": 1, "keep": 1},
        }
        peace, run = (InProcess(tiny_settings(Path(scratch, n), **changes)) for n in ("a", "b"))
        uri, checkpoints = f"checkpoint.uri={s3.uri}/run", Checkpoints(Uri(f"{s3.uri}/run"))
        for kill in range(args.kills + args.removals):
            process = processes.Process(target=train, args=(run, uri))
            methods, most = ("PUT POST", UPLOADS) if kill < args.kills else ("DELETE", REMOVALS)
            nth = dice.randint(1, most) + UPLOADS * (not kill)  # First, a checkpoint to lose.
            killer = Killer(s3, process, methods, nth, moment := dice.choice(MOMENTS))
            process.start()
            process.join()
            assert process.exitcode == -signal.SIGKILL, run.output
            shutil.rmtree(run.dir)
            for step in checkpoints.steps():
                checkpoint = Checkpoint.open(checkpoints.folder(step))
                for name, checksum in checkpoint.manifest["files"].items():
                    if name.endswith(".safetensors"):
                        slice_file.verify(checkpoint.path / name, checksum, blocks=True)
            newest = max(newest, killer.committed)
            assert checkpoints.steps()[-1] == newest
            kinds[killer.kind] += 1
            print(f"killed {moment} request {nth} ({killer.kind}): step {newest} is whole")
        s3.fault = s3.changed = lambda request: None
        run.finish(uri, "checkpoint.every=0")
        print(f"{kinds.total()} kills:", dict(kinds))
        compare(s3, peace.finish("checkpoint.every=0"))


if __name__ == "__main__":
    main()
