"""The study's table and its plot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.design import ARMS, RESULT, TASKS, UPDATES

Runs = Mapping[tuple[str, str], Sequence[Path]]
"""For each task and arm, the run folder of each seed."""

EXPLAINED = "critic/explained_variance"


def curve(run: Path, key: str) -> list[float]:
    return [json.loads(line)[key] for line in (run / "metrics.jsonl").read_text().splitlines()]


def held_out(seeds: Sequence[Path], key: str) -> list[float]:
    return [json.loads((run / RESULT).read_text())[key] for run in seeds]


def table(runs: Runs) -> str:
    """The mean of the seeds, and their sample deviation."""
    lines = [
        "| Task | Arm | Held-out sentiment | KL from the initial policy | Explained variance |",
        "|---|---|---|---|---|",
    ]
    for (task, arm), seeds in runs.items():
        explained = [median(curve(run, EXPLAINED)[-UPDATES:]) for run in seeds]
        columns = [held_out(seeds, "reward"), held_out(seeds, "kl"), explained]
        cells = [f"{fmean(column):z.2f} ± {stdev(column):.2f}" for column in columns]
        lines.append(f"| {' | '.join([task, arm, *cells])} |")
    return "\n".join(lines)


def plot(runs: Runs, to: Path) -> None:
    """A line is the mean of the seeds, its band their range, and a dot one run."""
    figure = Figure(figsize=(12, 3.3 * len(TASKS)), layout="constrained")
    rows = dict(zip(TASKS, figure.subplots(len(TASKS), 3, sharey="col"), strict=True))
    for (task, arm), seeds in runs.items():
        colour = f"C{list(ARMS).index(arm)}"
        *over_time, at_end = rows[task]
        for axes, key in zip(over_time, ("reward/sentiment", EXPLAINED), strict=True):
            values = np.array([curve(run, key) for run in seeds])
            steps = np.arange(1, values.shape[1] + 1)
            axes.plot(steps, values.mean(0), color=colour, label=arm)
            axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.1, lw=0)
            axes.locator_params("x", integer=True)
        at_end.scatter(held_out(seeds, "kl"), held_out(seeds, "reward"), color=colour)
    for task, (reward, explained, at_end) in rows.items():
        reward.set(title=f"{task}: sentiment of training samples", xlabel="step")
        explained.set(title=f"{task}: explained variance", xlabel="step", ylim=(-0.6, 1.05))
        at_end.set(title=f"{task}: held-out sentiment", xlabel="KL from the initial policy")
        at_end.set_xlim(left=0)
        reward.legend(frameon=False, fontsize="small")
    figure.savefig(to, dpi=100)
