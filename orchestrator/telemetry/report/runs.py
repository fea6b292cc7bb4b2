"""Read a run's folder, which may be in the middle of being written."""

import os.path
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from actors.errors import InputError
from orchestrator.telemetry import terminal
from orchestrator.telemetry.health import Health, HealthWarning
from orchestrator.telemetry.records import TOLD, Line, read_lines
from orchestrator.telemetry.report.charts import is_noise

Curve = dict[int, float]
"""From step to value, in step order."""
_SECTIONS = ("policy", "reference", "rollout", "algorithm", "rewards", "teachers")
"""Those of a config that the report looks into."""


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    config_text: str
    config: dict[str, Any]
    steps: int
    curves: dict[str, Curve]
    """Of training and of evaluation, by metric. None is empty."""
    noise: set[str]
    """The metrics that were only rounding noise. Their curves are zero."""
    events: list[Line]
    warnings: list[HealthWarning]

    def values(self, key: str) -> list[float]:
        return list(self.curves.get(key, {}).values())

    def names_under(self, prefix: str) -> list[str]:
        """What follows `prefix` in the metrics' keys."""
        return [key.removeprefix(prefix) for key in self.curves if key.startswith(prefix)]


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each run is named by its folder, or by as much of its path as tells it from the others."""
    if not folders:
        raise InputError("Name at least one run folder")
    paths = list(dict.fromkeys(Path(folder).resolve() for folder in folders))
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        names = [str(path.relative_to(os.path.commonpath(paths))) for path in paths]
    return [_read_run(path, name) for path, name in zip(paths, names, strict=True)]


def is_number(value: Any) -> bool:
    """One that can be summed and drawn."""
    return isinstance(value, int | float) and abs(value) < sys.float_info.max / 2**64


def _read_run(folder: Path, name: str) -> Run:
    if not folder.exists():
        raise InputError(f"{folder} does not exist. Give the folder that run.dir names")
    config_file = folder / "config.yaml"
    if not config_file.is_file() and not (folder / "metrics.jsonl").is_file():
        raise InputError(f"{folder} has no metrics.jsonl. Give the folder that run.dir names")
    config_text = config_file.read_text("utf-8", "replace") if config_file.is_file() else ""
    warnings: list[HealthWarning] = []

    def on_damage(message: str) -> None:
        terminal.warn(terminal.console(stderr=True), f"{name}/{message}")
        warnings.append(HealthWarning("damage", message, 0))

    config = _settings(config_text, on_damage)
    metrics, evaluations = (
        [
            {key: value for key, value in line.items() if is_number(value)}
            for line in read_lines(folder / file, on_damage)
        ]
        for file in ("metrics.jsonl", "evals.jsonl")
    )
    events = list(read_lines(folder / "events.jsonl", on_damage, TOLD))
    curves: defaultdict[str, Curve] = defaultdict(dict)
    for line in metrics + evaluations:
        for key, value in line.items():
            curves[key][line["step"]] = float(value)

    noise = {key for key, curve in curves.items() if is_noise(key, curve.values())}
    curves.update({key: dict.fromkeys(curves[key], 0.0) for key in noise})

    health = Health(config)
    warnings += [warning for line in metrics for warning in health.observe(line)]
    warnings += _kept_warnings(folder, on_damage)
    return Run(
        name=name,
        folder=folder,
        config_text=config_text,
        config=config,
        steps=metrics[-1]["step"] if metrics else 0,
        curves={key: dict(sorted(curve.items())) for key, curve in curves.items()},
        noise=noise,
        events=events,
        warnings=sorted(warnings, key=lambda warning: warning.step),
    )


def _settings(text: str, on_damage: Callable[[str], None]) -> dict[str, Any]:
    with suppress(Exception):  # Besides its own errors, YAML lets those of int() and date() out.
        config: dict[str, Any] = yaml.safe_load(text) or {}
        if all(isinstance(config.get(section) or {}, dict) for section in _SECTIONS):
            return config
    on_damage("config.yaml is damaged, so the report knows none of the run's settings")
    return {}


def _kept_warnings(folder: Path, on_damage: Callable[[str], None]) -> list[HealthWarning]:
    """Each resume repeats those of the preflight, so the first of each stands for all."""
    first_steps: dict[str, int] = {}
    for line in read_lines(folder / "warnings.jsonl", on_damage, TOLD):
        if message := line.get("message"):
            first_steps.setdefault(message, line["step"])
    return [HealthWarning("run", message, step) for message, step in first_steps.items()]
