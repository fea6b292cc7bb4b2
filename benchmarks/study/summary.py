"""The study's tables and its plot."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.design import CRITICS, REFERENCES, RESULT, UPDATES, run_folder

Runs = Mapping[str, Sequence[Path]]
"""For each arm, the run folder of each seed."""

EXPLAINED = "critic/explained_variance"


def finished(study: Path, arms: Sequence[str], seeds: Sequence[int]) -> Runs:
    """Arms that are compared get the same seeds: those that all of them have finished."""
    runs = {}
    for question in (CRITICS, REFERENCES):
        chosen = [arm for arm in question if arm in arms]
        if whole := [
            seed
            for seed in seeds
            if all((run_folder(study, arm, seed) / RESULT).exists() for arm in chosen)
        ]:
            runs |= {arm: [run_folder(study, arm, seed) for seed in whole] for arm in chosen}
    return runs


def curve(run: Path, key: str) -> list[float]:
    """By step. NaN where it is not logged."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line).get(key, np.nan) for line in lines]


def held_out(run: Path, key: str) -> float:
    return json.loads((run / RESULT).read_text())[key]


def tables(runs: Runs) -> str:
    both = {
        "Held-out sentiment": partial(held_out, key="reward"),
        "KL from the initial policy": partial(held_out, key="kl"),
    }
    critics = {"Explained variance": lambda run: median(curve(run, EXPLAINED)[-UPDATES:])}
    references = {
        "KL from the reference, first step": lambda run: curve(run, "kl")[0],
        "Last five steps": lambda run: fmean(curve(run, "kl")[-5:]),
    }
    return "\n\n".join(
        _table(own, both | columns)
        for arms, columns in ((CRITICS, critics), (REFERENCES, references))
        if (own := {arm: runs[arm] for arm in arms if arm in runs})
    )


def _table(runs: Runs, columns: Mapping[str, Callable[[Path], float]]) -> str:
    rows = [["Arm", "Seeds", *columns], ["---"] * (len(columns) + 2)]
    for arm, seeds in runs.items():
        cells = [_cell([measure(run) for run in seeds]) for measure in columns.values()]
        rows.append([f"`{arm}`", str(len(seeds)), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(values: Sequence[float]) -> str:
    """The mean of the seeds, and their sample deviation."""
    if np.isnan(values).any():
        return ""
    return f"{fmean(values):z.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")


def plot(runs: Runs, to: Path) -> None:
    """A line is the mean of the seeds, its band their range, and a dot one run."""
    figure = Figure(figsize=(12, 6.6), layout="constrained")
    questions = [
        (CRITICS, EXPLAINED, "Explained variance"),
        (REFERENCES, "kl", "KL from the reference"),
    ]
    for (arms, key, title), row in zip(questions, figure.subplots(2, 3), strict=True):
        reward, own, at_end = row
        for index, arm in enumerate(arms):
            if not (seeds := runs.get(arm)):
                continue
            colour = f"C{index}"
            for axes, name in ((reward, "reward/sentiment"), (own, key)):
                values = np.array([curve(run, name) for run in seeds])
                steps = np.arange(1 - values.shape[1], 1) + UPDATES
                axes.plot(steps, values.mean(0), color=colour, label=arm)
                axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.1)
                axes.locator_params("x", integer=True)
            dots = ([held_out(run, name) for run in seeds] for name in ("kl", "reward"))
            at_end.scatter(*dots, color=colour)
        reward.set(title="Sentiment of training samples", xlabel="update of the policy")
        own.set(title=title, xlabel="update of the policy")
        at_end.set(title="Held-out sentiment", xlabel="KL from the initial policy")
        at_end.set_xlim(left=0)
        if reward.lines:
            reward.legend(frameon=False, fontsize="small")
    figure.savefig(to, dpi=100)
