"""What waiting for a remote rewarder costs: with more workers, and with stale samples."""

import tempfile
from pathlib import Path
from statistics import median

from tests.runs import Run, tiny_settings
from tests.servers import RewardServer
from tests.tiny import tiny_model


def typical(run: Run, key: str, first: int, last: int) -> float:
    return float(median(run.column(key)[first - 1 : last]))


def workers(folder: Path) -> None:
    """One request at a time from each worker, at 0.1 s a request."""
    with RewardServer(latency=0.1) as server:
        remote = {"kind": "http", "url": f"{server.url}/score", "batch_size": 1, "concurrency": 1}
        settings = tiny_settings(
            folder,
            data={"prompts_per_step": 8, "samples_per_prompt": 4},
            rewards={"letters": None, "remote": remote},
            algorithm={"advantage": "grpo", "kl_coef": 0},
        )
        run = Run(settings).finish("run.steps=4").finish("run.steps=8", "rewards.remote.workers=4")
    one, four = (typical(run, "time/phase/score", *steps) for steps in ((2, 4), (6, 8)))
    print(f"scoring: {one:.2f} s with one worker, {four:.2f} s with four: {one / four:.2f} times")


def staleness(folder: Path) -> None:
    """The server's delay is set to the time of a step without it."""
    model = tiny_model("llama", "bpe", hidden_size=256, intermediate_size=2048)
    with RewardServer() as server:
        remote = {"kind": "http", "url": f"{server.url}/score", "batch_size": 64}
        settings = tiny_settings(
            folder,
            data={"prompts_per_step": 64},
            policy={"model": model, "lr": 1e-5},
            critic={"model": model, "lr": 1e-5},
            rollout={"max_new_tokens": 16, "ignore_eos": True},
            rewards={"letters": None, "remote": remote},
        )
        run = Run(settings).start("run.steps=42", "checkpoint.every=0")
        run.reach(20)
        server.latency = rest = typical(run, "time/step", 6, 20)
        run.wait().finish("run.steps=68", "checkpoint.every=0", "algorithm.max_staleness=1")
    fresh, stale = typical(run, "time/step", 23, 42), typical(run, "time/step", 48, 67)
    print(
        f"a step of {rest:.2f} s and a rewarder as slow: {fresh:.2f} s at staleness 0, "
        f"{stale:.2f} s at 1: {fresh / stale:.2f} times"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        workers(Path(scratch, "workers"))
        staleness(Path(scratch, "staleness"))
