"""Train every arm through the real command. Run it again to go on where it stopped."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import transformers

from benchmarks.study import critics, held_out, summary
from benchmarks.study.design import ARMS, COMMON, POLICY, RESULT, TASKS

SEEDS = (0, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/study"))
    folder = parser.parse_args().dir.resolve()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    critics.save_constant(folder / "constant")
    critics.save_twin(folder / "twin")
    runs = {
        (name, arm): [folder / f"{name}-{arm}-{seed}" for seed in SEEDS]
        for name, task in TASKS.items()
        for arm in task.arms
    }
    for seed in SEEDS:
        for (task, arm), folders in runs.items():
            train(folders[seed], [*COMMON, *TASKS[task].overrides, *ARMS[arm], f"run.seed={seed}"])
    print(f"\nThe initial policy's held-out sentiment: {held_out.measure(POLICY)['reward']:.2f}\n")
    print(summary.table(runs))
    summary.plot(runs, folder / "study.png")
    print(f"\nThe plot is in {folder / 'study.png'}")


def train(run: Path, overrides: list[str]) -> None:
    """Only the logs and the result are kept: the weights of one run take 2 GB."""
    saved = run / RESULT
    if not saved.exists():
        shutil.rmtree(run, ignore_errors=True)  # An unfinished run may have had other settings.
        command = [sys.executable, "-m", "parley", "train", "sentiment", f"run.dir={run}"]
        done = subprocess.run(command + overrides, cwd=run.parent, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        saved.write_text(json.dumps(held_out.measure(run / "policy") | {"overrides": overrides}))
        for weights in ("checkpoints", "policy"):
            shutil.rmtree(run / weights)
    result = json.loads(saved.read_text())
    if result.get("overrides") != overrides:
        raise SystemExit(f"{run} was trained with other settings. Delete it, or change --dir.")
    print(f"{run.name}: sentiment {result['reward']:.2f}, KL {result['kl']:.1f}", flush=True)


if __name__ == "__main__":
    main()
