"""Reading an evaluation's metrics back by their keys, and showing them in the terminal."""

import re
from collections.abc import Iterable, Mapping

from rich.console import Console

from orchestrator.telemetry import terminal

_BY = "eval/by/"
_OF_TEACHERS = ("teacher_kl", "teacher_log_ratio", "teacher_logprob")


def stderr_key(key: str) -> str:
    """A prefix, because any suffix could also be the name of a rewarder or of what it logs."""
    return key.replace("eval/", "eval/stderr/", 1)


def pass_names(keys: Iterable[str]) -> list[str]:
    """Each `pass@K` that there is, by rising K."""
    ks = {int(match[1]) for key in keys if (match := re.fullmatch(r"eval/pass@(\d+)", key))}
    return [f"pass@{k}" for k in sorted(ks)]


def by_value(keys: Iterable[str]) -> tuple[list[str], list[str]]:
    """(the values of `eval.group_by`, the figures to tabulate for each). A value may hold a /."""
    keys = list(keys)
    values = (key.removeprefix(_BY).rpartition("/")[0] for key in keys if key.startswith(_BY))
    passes = pass_names(keys)
    taught = [name for name in _OF_TEACHERS if f"eval/{name}" in keys]
    reward = ["reward"] if "eval/reward" in keys or not taught else []
    return list(dict.fromkeys(values)), [*reward, *dict.fromkeys(passes[:1] + passes[-1:]), *taught]


def headline(metrics: Mapping[str, float]) -> str:
    """One short line, however many figures there are."""
    largest = [name for name in pass_names(metrics)[-1:] if name != "pass@1"]
    names = [
        "reward",
        *largest,
        "kl",
        "teacher_kl",
        "teacher_logprob",
        "length",
        "loss",
        "accuracy",
    ]
    names += ["dropped"] if metrics.get("eval/dropped") else []
    found = {name: metrics[key] for name in names if (key := f"eval/{name}") in metrics}
    return "  ".join(f"{name} {_figure(value)}" for name, value in found.items())


def show(console: Console, metrics: Mapping[str, float], group_by: str | None) -> None:
    def error(key: str) -> str:
        found = metrics.get(stderr_key(key))
        return "" if found is None else _figure(found)

    def estimate(key: str) -> str:
        return (
            " ± ".join(filter(None, (_figure(metrics[key]), error(key)))) if key in metrics else ""
        )

    rows = [
        [terminal.on_one_line(key.removeprefix("eval/")), _figure(value), error(key)]
        for key, value in metrics.items()
        if not key.startswith((_BY, stderr_key("eval/")))
    ]
    console.print()
    terminal.table(console, [["figure", "value", "standard error"], *rows])
    values, figures = by_value(metrics)
    if group_by and values:
        rows = [
            [
                terminal.on_one_line(value),
                _figure(metrics[f"{_BY}{value}/prompts"]),
                *(estimate(f"{_BY}{value}/{name}") for name in figures),
            ]
            for value in values
        ]
        console.print()
        terminal.table(console, [[group_by, "prompts", *figures], *rows])
    console.print()


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
