"""What staleness 4 gains against a slow grader (`speed`), and costs in steps (`learning`)."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from orchestrator.config.loader import load, plain
from orchestrator.config.schema import TrainConfig
from tests.runs import Run, tiny_settings

RULE = """
import asyncio

async def letters(prompt, response, **columns):
    await asyncio.sleep(4 if columns["slow"] else 0)
    return sum("a" <= letter <= "z" for letter in response) / 8
"""
GOAL, WINDOW, MOST_STEPS = 0.85, 5, 60


def seconds_a_step(folder: Path, staleness: int, steps: int) -> float:
    settings = tiny_settings(
        folder,
        run={"steps": steps},
        data={"prompts_per_step": 16, "shuffle": False},
        algorithm={"max_staleness": staleness},
        checkpoint={"every": 0},
    )
    rows = (json.dumps({"prompt": f"row {n}", "slow": n % 16 == 5}) for n in range(64))
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    (folder / "rules.py").write_text(RULE)
    run = Run(settings).finish()
    mean, oldest = fmean(run.column("time/step")), max(run.column("rollout/staleness"))
    print(f"staleness {staleness}: {mean:.2f} s a step over {steps}; oldest sample {oldest:.0f}")
    return mean


def steps_to_goal(folder: Path, staleness: int, seed: int) -> int | None:
    """The first step at which the sentiment recipe's last rewards have a mean of `GOAL`."""
    overrides = [f"run.dir={folder / 'run'}", f"run.seed={seed}", f"run.steps={MOST_STEPS}"]
    overrides += [f"algorithm.max_staleness={staleness}", "data.eval=null", "checkpoint.every=0"]
    run = Run(plain(load(TrainConfig, "sentiment", overrides))).start("run.in_process=true")
    try:
        for step in range(WINDOW, MOST_STEPS + 1):
            run.reach(step)
            if fmean(run.column("reward/mean")[step - WINDOW : step]) >= GOAL:
                return step
        return None
    finally:
        run.process.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:] == ["learning"]:
            for seed in range(3):
                found = [steps_to_goal(Path(scratch, f"{n}-{seed}"), n, seed) for n in (0, 4)]
                print(f"seed {seed}: steps at staleness 0 and 4: {found}", flush=True)
        else:
            slow, fast = (seconds_a_step(Path(scratch, str(n)), n, 10 + 5 * n) for n in (0, 4))
            print(f"{slow / fast:.2f} times as fast")
