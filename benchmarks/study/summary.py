"""The study's table and its plot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.design import ARMS, TASKS

Runs = Mapping[tuple[str, str], Sequence[Path]]
"""For each task and arm, the run folder of each seed."""

EXPLAINED = "critic/explained_variance"


def curve(run: Path, key: str) -> list[float]:
    return [json.loads(line)[key] for line in (run / "metrics.jsonl").read_text().splitlines()]


def table(runs: Runs) -> str:
    lines = [
        "| Task | Arm | Held-out sentiment | KL from the initial policy | Explained variance |",
        "|---|---|---|---|---|",
    ]
    for (task, arm), seeds in runs.items():
        results = [json.loads((run / "held-out.json").read_text()) for run in seeds]
        columns = [[result[key] for result in results] for key in ("reward", "kl")]
        columns.append([median(curve(run, EXPLAINED)[-10:]) for run in seeds])
        cells = [f"{fmean(column):.2f} ± {stdev(column):.2f}" for column in columns]
        lines.append(f"| {' | '.join([task, arm, *cells])} |")
    return "\n".join(lines)


def plot(runs: Runs, to: Path) -> None:
    """A line is the mean of the seeds, and its band their range."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = dict(zip(TASKS, figure.subplots(2, len(TASKS), sharey="row").T, strict=True))
    for (task, arm), seeds in runs.items():
        colour = f"C{list(ARMS).index(arm)}"
        for axes, key in zip(panels[task], ("reward/sentiment", EXPLAINED), strict=True):
            values = np.array([curve(run, key) for run in seeds])
            steps = np.arange(1, values.shape[1] + 1)
            axes.plot(steps, values.mean(0), color=colour, label=arm)
            axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.12, lw=0)
    for task, (reward, explained) in panels.items():
        reward.set(title=f"The {task} task", ylabel="sentiment of training samples")
        explained.set(xlabel="step", ylabel="explained variance", ylim=(-0.6, 1.05))
        for axes in (reward, explained):
            axes.locator_params("x", integer=True)
    figure.axes[0].legend(frameon=False)
    figure.savefig(to, dpi=100)
