"""Read a run's folder, which may be in the middle of being written."""

import json
import math
import os.path
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from actors.errors import InputError
from orchestrator.telemetry.health import Health, HealthWarning
from orchestrator.telemetry.report.charts import is_noise

Line = dict[str, Any]
Curve = dict[int, float]
"""From step to value, in step order."""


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


def parse_lines(lines: Iterable[bytes]) -> Iterator[Line]:
    """The lines that are whole and have a step."""
    for text in lines:
        with suppress(ValueError):
            line = json.loads(text)
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _read_run(folder: Path, name: str) -> Run:
    if not folder.exists():
        raise InputError(f"{folder} does not exist. Give the folder that run.dir names")
    config_file = folder / "config.yaml"
    if not config_file.is_file() and not (folder / "metrics.jsonl").is_file():
        raise InputError(f"{folder} has no metrics.jsonl. Give the folder that run.dir names")
    config_text = config_file.read_text("utf-8", "replace") if config_file.is_file() else ""
    try:
        config = yaml.safe_load(config_text) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{config_file} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{config_file} does not hold a run's settings")

    metrics = _read(folder / "metrics.jsonl")
    curves: defaultdict[str, Curve] = defaultdict(dict)
    for line in metrics + _read(folder / "evals.jsonl"):
        for key, value in line.items():
            if is_number(value):
                curves[key][line["step"]] = value

    noise = {key for key, curve in curves.items() if is_noise(key, curve.values())}
    curves.update({key: dict.fromkeys(curves[key], 0.0) for key in noise})

    health = Health(config)
    warnings = [warning for line in metrics for warning in health.observe(line)]
    warnings += _kept_warnings(folder)
    return Run(
        name=name,
        folder=folder,
        config_text=config_text,
        config=config,
        steps=metrics[-1]["step"] if metrics else 0,
        curves={key: dict(sorted(curve.items())) for key, curve in curves.items()},
        noise=noise,
        events=_read(folder / "events.jsonl"),
        warnings=sorted(warnings, key=lambda warning: warning.step),
    )


def _kept_warnings(folder: Path) -> list[HealthWarning]:
    """Each resume repeats those of the preflight, so the first of each stands for all."""
    first_steps: dict[str, int] = {}
    for line in _read(folder / "warnings.jsonl"):
        if message := line.get("message"):
            first_steps.setdefault(message, line["step"])
    return [HealthWarning("run", message, step) for message, step in first_steps.items()]


def _read(path: Path) -> list[Line]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        return list(parse_lines(file))
