"""What the report shows: which charts, which headline figures, and the tables' numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from actors.types.episode import COUNTS
from orchestrator.config.schema import REWARD_SUMMARIES
from orchestrator.telemetry.eval_figures import by_value, pass_names, stderr_key
from orchestrator.telemetry.report.charts import Chart, Mark, draw, ends
from orchestrator.telemetry.report.runs import Run

# A chart's (metric, title, note). One that no run has values for is left out.
_Plot = tuple[str, str, str]
Estimate = tuple[float | None, float | None]
"""A figure and its standard error."""

_LEARNING: list[_Plot] = [
    ("loss", "Loss", "On the training batch"),
    ("accuracy", "Accuracy", "On the training batch"),
    ("reward/std", "Reward spread", "Standard deviation within a step"),
]
_HELD_OUT: list[_Plot] = [
    ("eval/kl", "Held-out KL", "Nats a response"),
    ("eval/log_ratio", "Held-out log-ratio", "Not a KL, at these sampling settings"),
    ("eval/length", "Held-out length", "Tokens a response"),
    ("eval/loss", "Held-out loss", "On rows that are not trained on"),
    ("eval/accuracy", "Held-out accuracy", "On rows that are not trained on"),
]
_POLICY: list[_Plot] = [
    ("policy/entropy", "Entropy", "Nats a token"),
    ("response/length", "Response length", "Tokens"),
    ("response/truncated", "Cut responses", "Share that hit the length limit"),
    ("response/tied", "Tied prompts", "Share whose samples all have one reward"),
    ("policy/clip_fraction", "Policy clipping", "Share of tokens"),
    ("policy/loss", "Policy loss", "Clipped surrogate"),
    ("policy/grad_norm", "Policy gradient norm", "Before clipping"),
    ("policy/lr", "Policy learning rate", "After the schedule"),
    ("kl/coef", "KL coefficient", "Weight of the penalty"),
    ("rollout/logprob_gap", "Sampler against trainer", "Mean absolute gap in log-probs"),
    ("response/dropped", "Dropped samples", "Left out of training"),
]
_SAMPLING: list[_Plot] = [
    ("rollout/dropped_ties", "Tied groups replaced", "By dynamic sampling"),
    ("rollout/staleness", "Staleness", "Age of the oldest sample, in steps"),
    ("rollout/staleness/mean", "Mean staleness", "Age of the samples, in steps"),
]
_CRITIC: list[_Plot] = [
    (
        "critic/explained_variance",
        "Explained variance",
        "1 is perfect, 0 a constant; cut off at -1",
    ),
    ("critic/loss", "Critic loss", "Error of the values"),
    ("critic/clip_fraction", "Critic clipping", "Share of values"),
    ("critic/grad_norm", "Critic gradient norm", "Before clipping"),
    ("critic/lr", "Critic learning rate", "After the schedule"),
]
_OPTIMIZER: list[_Plot] = [
    ("grad_norm", "Gradient norm", "Before clipping"),
    ("lr", "Learning rate", "After the schedule"),
]
_HEADLINES = {
    "reward/mean": "Reward",
    "eval/reward": "Held-out reward",
    "kl": "KL",
    "teacher_kl": "KL to the teachers",
    "policy/entropy": "Entropy",
    "response/length": "Length",
    "loss": "Loss",
    "eval/loss": "Held-out loss",
    "eval/accuracy": "Held-out accuracy",
}
# A step whose rewards hardly vary can explain minus thousands, and would flatten all the others.
_FLOORS = {"critic/explained_variance": -1.0}
_MOST_OF_A_KIND = 12
"""Charts of ages, of logged keys, or of a column's values."""
_MOST_MARKS = 20
BRIDGE_COLUMNS = {
    "cut": "Cut to fit",
    "overflows": "Too long",
    "unknown": "Unknown tokens",
    "invalid_bytes": "Invalid bytes",
    "inflation": "Token inflation",
    "seconds": "Seconds",
}


def chart_sections(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    """The charts under each heading."""
    scores = [
        (f"reward/{name}", f"Rewarder: {name}", "Mean score, before its weight")
        for name in _names_under(runs, "reward/")
        if name not in REWARD_SUMMARIES and "/" not in name
    ]
    failures = [
        (kind + name, f"Failures: {name.removesuffix('/failures')}", "Each step")
        for kind in ("reward/", "teacher/")
        for name in _names_under(runs, kind)
        if name.endswith("/failures") and any(any(run.values(kind + name)) for run in runs)
    ]
    held_out_scores = [
        (f"eval/reward/{name}", f"Held-out: {name}", "Mean score, before its weight")
        for name in _names_under(runs, "eval/reward/")
        if "/" not in name
    ]
    keys = _names_under(runs, "")
    held_out = [
        ("eval/reward", "Held-out reward", "On fixed prompts and seeds"),
        *((f"eval/{name}", name, "Share of prompts that pass") for name in pass_names(keys)),
        *_teachers(runs, "eval/", ", held out"),
        *_HELD_OUT,
        *held_out_scores,
        *_logged(runs, "eval/reward/"),
        *_if_ever(runs, ("eval/dropped", "Held-out samples dropped", "Not in the means")),
    ]
    column_values, figures = by_value(keys)
    values = [
        (f"eval/by/{value}/{figures[0]}", value, f"Held-out {figures[0]}")
        for value in column_values[:_MOST_OF_A_KIND]
    ]
    ages = sorted(int(age) for age in _names_under(runs, "rollout/staleness/") if age.isdecimal())
    sampling = [
        *_SAMPLING,
        *(
            (f"rollout/staleness/{age}", f"Samples of age {age}", "Share of the step's")
            for age in ages[-_MOST_OF_A_KIND:]
        ),
    ]
    sections = {
        "Learning": [
            chart(runs, "reward/mean", "Reward", "Mean of the weighted sum"),
            chart(runs, "kl", "KL from the reference", "Nats a response"),
            _reward_against_kl(runs),
            *(chart(runs, *plot) for plot in _teachers(runs)),
            *(
                chart(runs, *plot)
                for plot in scores + failures + _logged(runs, "reward/") + _LEARNING
            ),
        ],
        "Held out": [chart(runs, *plot) for plot in held_out],
        "Held out, by value": [chart(runs, *plot) for plot in values],
        "Policy": [chart(runs, *plot) for plot in _POLICY],
        "Sampling": [chart(runs, *plot) for plot in sampling],
        "Episodes": [chart(runs, *plot) for plot in _episodes(runs)],
        "Critic": [chart(runs, *plot) for plot in _CRITIC],
        "Optimizer": [chart(runs, *plot) for plot in _OPTIMIZER],
    }
    return {name: [*filter(None, charts)] for name, charts in sections.items() if any(charts)}


def _teachers(runs: Sequence[Run], prefix: str = "", held_out: str = "") -> list[_Plot]:
    titles = {
        "kl": ("KL to {}", "Nats an action"),
        "log_ratio": ("Log-ratio to {}", "Not a KL, at these sampling settings"),
        "logprob": ("Log-prob under {}", "Nats a byte"),
    }
    keys = ((key, *key.split("/")) for key in _names_under(runs, f"{prefix}teacher/"))
    return [
        (f"{prefix}teacher/{key}", titles[figure][0].format(name) + held_out, titles[figure][1])
        for key, name, figure in keys
        if figure in titles
    ]


def _episodes(runs: Sequence[Run]) -> list[tuple[str, str, str]]:
    counts = ((f"episode/{key}", f"Episodes: {key}", "Each step") for key in COUNTS)
    means = [("episode/turns", "Turns", "Mean"), ("episode/tokens", "Tokens", "With observations")]
    return [*means, *(plot for each in counts for plot in _if_ever(runs, each))]


def chart(runs: Sequence[Run], key: str, title: str, note: str) -> Chart | None:
    lowest = [0, _FLOORS.get(key, -np.inf)]
    points = {
        number: np.maximum([*run.curves[key].items()], lowest)
        for number, run in enumerate(runs)
        if key in run.curves
    }
    errors = {
        number: [run.curves.get(stderr_key(key), {}).get(step, 0) for step in run.curves[key]]
        for number, run in enumerate(runs)
        if number in points and key.startswith("eval/")
    }
    if any(key in run.noise for run in runs):
        note += "; rounding noise is drawn as 0"
    if not points:
        return None
    drawn = draw(key, title, note, points, errors=errors)
    marks = (mark for number in points for mark in _marks(runs[number], number))
    return replace(drawn, marks=[mark for mark in marks if drawn.x.low < mark.step < drawn.x.high])


def _marks(run: Run, number: int) -> list[Mark]:
    """Each before the first step that has the change. Steps that were redone later have it too."""
    marks, earliest = list[Mark](), np.inf
    for event in reversed(run.events):
        earliest = min(earliest, event["step"])
        if event.get("kind") == "change" and len(marks) < _MOST_MARKS:
            text = f"From step {earliest + 1}: {event.get('message')}"
            marks.append(Mark(number, earliest + 0.5, text))
    return marks[::-1]


def idle_charts(runs: Sequence[Run]) -> list[Chart]:
    roles = _names_under(runs, "idle/")
    charts = (chart(runs, f"idle/{role}", f"Idle: {role}", "Share of the step") for role in roles)
    return list(filter(None, charts))


def value_table(run: Run) -> tuple[list[str], list[tuple[str, float, list[list[Estimate]]]]]:
    """The figures' names, and for each value of `eval.group_by` in the latest evaluation: its
    prompts, and each figure in the first evaluation that had the value and in the latest.
    """

    def estimates(key: str, steps: list[int]) -> list[Estimate]:
        curve, errors = (run.curves.get(each, {}) for each in (key, stderr_key(key)))
        return [(curve.get(step), errors.get(step)) for step in steps]

    values, figures = by_value(run.curves)
    latest, rows = max(run.curves.get("eval/length", [0])), []
    for value in values:
        if latest in (prompts := run.curves.get(f"eval/by/{value}/prompts", {})):
            steps = sorted({min(prompts), latest})
            cells = [estimates(f"eval/by/{value}/{name}", steps) for name in figures]
            rows.append((value, prompts[latest], cells))
    return figures, rows


def _logged(runs: Sequence[Run], prefix: str) -> list[_Plot]:
    names = [name for name in _names_under(runs, prefix) if name.split("/")[1:2] == ["logs"]]
    return [
        (prefix + name, name.replace("/logs/", ": ", 1), "Mean of what the rewarder logged")
        for name in names[:_MOST_OF_A_KIND]
    ]


def _if_ever(runs: Sequence[Run], *plots: _Plot) -> list[_Plot]:
    return [plot for plot in plots if any(any(run.values(plot[0])) for run in runs)]


def _reward_against_kl(runs: Sequence[Run]) -> Chart | None:
    points = {}
    for number, run in enumerate(runs):
        kl, reward = run.curves.get("kl", {}), run.curves.get("reward/mean", {})
        if pairs := [(kl[step], reward[step]) for step in kl if step in reward]:
            points[number] = np.array(pairs, float)
    title, note = "Reward against KL", "What each nat of drift bought"
    return draw("reward-kl", title, note, points, against="KL") if points else None


def _names_under(runs: Sequence[Run], prefix: str) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.names_under(prefix)))


def headlines(run: Run) -> list[tuple[str, float, float]]:
    """(label, at the start, at the end)"""
    present = {key: label for key, label in _HEADLINES.items() if key in run.curves}
    return [(label, *ends(key, run.values(key))) for key, label in present.items()]


def models(run: Run) -> list[tuple[str, str]]:
    """(role, model) for each role that ran with one."""
    roles = run.config | {
        f"{kind}.{name}": section
        for kind in ("teachers", "rewards")
        for name, section in (run.config.get(kind) or {}).items()
    }
    named = {
        role: section.get("model") for role, section in roles.items() if isinstance(section, dict)
    }
    named.setdefault("model", run.config.get("model"))
    algorithm = run.config.get("algorithm") or {}
    if algorithm.get("advantage", "gae") != "gae":
        named.pop("critic", None)
    if algorithm.get("kl_coef") == 0:
        named.pop("reference", None)
    return [(role, model) for role, model in named.items() if isinstance(model, str)]


def time_spent(run: Run, prefix: str) -> list[tuple[str, float, float]]:
    """(name, seconds, share of the steps' time) for each phase or role, the longest first."""
    seconds = {name: sum(run.values(prefix + name)) for name in run.names_under(prefix)}
    phases = sum(sum(run.values(f"time/phase/{name}")) for name in run.names_under("time/phase/"))
    whole = max(sum(run.values("time/step")), phases, *seconds.values())
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    return [(name, spent, spent / whole) for name, spent in ranked if spent > 0]


def bridge_costs(run: Run) -> dict[str, dict[str, float]]:
    """For each role, the mean over steps of each of BRIDGE_COLUMNS that it reports."""
    costs: dict[str, dict[str, float]] = {}
    for name in run.names_under("bridge/"):
        role, _, column = name.rpartition("/")
        if role and column in BRIDGE_COLUMNS:
            values = run.values(f"bridge/{name}")
            # A step without overflows does not mention them.
            steps = run.steps if column == "overflows" else len(values)
            costs.setdefault(role, {})[column] = sum(values) / steps
    return costs
