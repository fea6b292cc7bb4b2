"""Train every arm through the real command, seed by seed. Run it again to go on."""

import argparse
import json
import multiprocessing
import os
import shutil
from pathlib import Path

from benchmarks.study import summary
from benchmarks.study.design import ARMS, COMMON, RESULT, SEEDS, run_folder
from orchestrator.cluster import heap


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/study"))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--set", nargs="+", default=[], help="further overrides for every run")
    parser.add_argument("--summary", action="store_true", help="train nothing")
    options = parser.parse_args()
    study = options.dir.resolve()
    os.environ["OMP_NUM_THREADS"] = "1"  # For more cores, start it again with other seeds.
    heap.use_huge_pages()
    heap.reuse_memory()
    for seed in [] if options.summary else options.seeds:
        for arm in options.arms:
            overrides = [*COMMON, *ARMS[arm], f"run.seed={seed}", *options.set]
            complete(run_folder(study, arm, seed), overrides)
    if not (runs := summary.finished(study, options.arms, options.seeds)):
        raise SystemExit(f"No seed in {study} has all of these arms. Choose fewer with --arms.")
    print(f"\n{summary.tables(runs)}")
    summary.plot(runs, study / "study.png")
    print(f"\nThe plot is in {study / 'study.png'}")


def complete(run: Path, overrides: list[str]) -> None:
    if not (run / RESULT).exists():
        from benchmarks.study.run import train

        shutil.rmtree(run, ignore_errors=True)  # An unfinished run may have had other settings.
        run.parent.mkdir(parents=True, exist_ok=True)
        context = multiprocessing.get_context("fork")  # So that the imports are paid for once.
        process = context.Process(target=train, args=(run, overrides))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{run.name} failed. See {run.with_suffix('.out')}")
    result = json.loads((run / RESULT).read_text())
    if result["overrides"] != overrides:
        raise SystemExit(f"{run} was trained with other settings. Delete it, or change --dir.")
    line = "sentiment {reward:.2f}, KL {kl:.1f}, {core_seconds:.0f} core-seconds".format(**result)
    print(f"{run.name}: {line}", flush=True)


if __name__ == "__main__":
    main()
