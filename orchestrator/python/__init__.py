"""`parley.train`, `parley.sft` and `parley.rm`: the commands of those names, as functions."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actors.errors import InputError
from orchestrator.config.loader import load
from orchestrator.config.schema import STAGES, JobConfig, trained_role
from orchestrator.python import driver
from orchestrator.python.inputs import Inputs
from orchestrator.python.settings import Nowhere, Store, as_overrides, as_setting
from orchestrator.telemetry.folder import EXPORTED, RunFolder

Config = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class RunResult:
    """What a run's folder holds, from its first step on, however often it was resumed."""

    dir: Path
    model: Path | str | None
    """The trained model's folder, or its URI if this disk had no room for it.

    None if `parley stop` ended the run early.
    """
    metrics: list[dict[str, Any]] = field(repr=False)
    """One for each step, as in `metrics.jsonl`."""
    evals: list[dict[str, Any]] = field(repr=False)
    """One for each evaluation, as in `evals.jsonl`."""


def train(config: Config, /, **overrides: Any) -> RunResult:
    """Run PPO. The same call again resumes the run.

    `config` is a YAML file, a recipe's name or a mapping. An override is merged into its section,
    as in `run={"steps": 10}`. `data.train` and `data.eval` take a `datasets.Dataset`, and
    `rewards={"name": function}` takes any function of `(prompt, response, **columns)`.

    Raises `InputError` for a wrong config or data, and `RunError` if the run fails. An interrupt
    saves the run, and is then raised.
    """
    return _run("train", config, overrides)


def sft(config: Config, /, **overrides: Any) -> RunResult:
    """Fine-tune a model on demonstrations. The arguments are those of `train`."""
    return _run("sft", config, overrides)


def rm(config: Config, /, **overrides: Any) -> RunResult:
    """Train a reward model on preference pairs. The arguments are those of `train`."""
    return _run("rm", config, overrides)


def _run(stage: str, given: Config, overrides: Mapping[str, Any]) -> RunResult:
    if not isinstance(given, str | os.PathLike | Mapping):
        found = type(given).__name__
        raise InputError(f"a config is a file, a recipe's name or a mapping, and not a {found}")

    def loaded(store: Store) -> JobConfig:
        return load(STAGES[stage], as_setting("", given, store), as_overrides(overrides, store))

    # The first reading finds the config's mistakes before anything is written, and says where to.
    path = Path(loaded(Nowhere()).run.dir).expanduser().absolute()
    driver.run(config := loaded(Inputs(path)))
    return _result(path, trained_role(stage), config.checkpoint.uri)


def _result(path: Path, role: str, uri: str | None) -> RunResult:
    folder = RunFolder(path, "")
    metrics, evals = (list(folder.records(name)) for name in ("metrics.jsonl", "evals.jsonl"))
    finished = metrics and folder.read(EXPORTED, None) == metrics[-1]["step"]
    model = f"{uri.rstrip('/')}/{role}" if uri and not (path / role).exists() else path / role
    return RunResult(path, model if finished else None, metrics, evals)
