"""Reading a config from YAML and overrides, and writing it back."""

import difflib
import os.path
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from omegaconf import OmegaConf

from actors.config import TextConfig
from actors.errors import InputError
from actors.settings import REQUIRED, Section
from orchestrator.config.environment import as_written
from orchestrator.config.files import locate, rewrite_files
from orchestrator.config.job import job_id
from orchestrator.config.reading import Override, read
from orchestrator.config.schema import (
    JobConfig,
    ScoreConfig,
    SupervisedConfig,
    TrainConfig,
)
from orchestrator.config.typed import build, section_class

S = TypeVar("S", bound=Section)

_PACKAGE = Path(__file__).parents[1]
# A wheel holds a copy of the repository's configs/.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"


def load(schema: type[S], source: str | Mapping[str, Any], overrides: Sequence[Override] = ()) -> S:
    """`source` is a YAML file, a recipe's name, or the settings themselves."""
    path = find(source) if isinstance(source, str) else source
    if schema is ScoreConfig:
        settings, problems = read(TrainConfig, path, overrides)
        settings = _part_of(TrainConfig, schema, settings)
    else:
        settings, problems = read(schema, path, overrides)
    _require_stage(schema, settings)
    config = build(schema, settings, problems)

    folders = [Path(), path.parent] if isinstance(path, Path) else [Path()]

    def absolute(name: str) -> str:
        found = locate(name, folders)
        # Each node of a Ray job has its own copy of the working directory.
        if found is None or (job_id() and not found.is_absolute()):
            return str(found or name)
        return str(found.absolute())

    rewrite_files(config, absolute, folders)
    for role in config.roles().values() if isinstance(config, JobConfig) else ():
        # Without the dot, a folder beside the config could hide a model on the hub.
        if isinstance(role, TextConfig) and role.model.startswith("./"):
            role.model = role.model if Path(role.model).exists() else absolute(role.model)
    return config


def _part_of(whole: type[Section], part: type[Section], settings: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that only `whole` has, and without a role that names no model yet."""
    known, own = get_type_hints(whole), get_type_hints(part)
    kept = {key: value for key, value in settings.items() if key in own or key not in known}
    for key, value in list(kept.items()):
        if isinstance(value, dict) and (section := section_class(own.get(key))):
            kept[key] = _part_of(known[key], section, value)
            if issubclass(section, TextConfig) and value.get("model", REQUIRED) == REQUIRED:
                del kept[key]
    return kept


def _require_stage(schema: type[Section], settings: dict[str, Any]) -> None:
    """Another stage's config would otherwise draw a complaint about each of its keys."""
    if schema is TrainConfig and "model" in settings and not {"policy", "rewards"} & set(settings):
        raise InputError(
            "this config has `model` and no `policy`, so it is for `parley sft` or `parley rm`. "
            "To check it, add --stage sft or --stage rm"
        )
    if issubclass(schema, SupervisedConfig) and "policy" in settings and "model" not in settings:
        raise InputError("this config has `policy` and no `model`, so it is for `parley train`")


def find(source: str) -> Path:
    for path in (os.path.expanduser(source), RECIPES / f"{source}.yaml"):  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113 - Path raises for an unknown user or a long name
            return Path(path)
    if os.path.isfile(stored := os.path.join(source, "config.yaml")):  # noqa: PTH113, PTH118
        raise InputError(f"{source!r} is a folder. Give its config, {stored}")
    names = sorted(str(p.relative_to(RECIPES).with_suffix("")) for p in RECIPES.rglob("*.yaml"))
    near = difflib.get_close_matches(source, names, 1)
    hint = f"Did you mean {near[0]}?" if near else f"The recipes are {', '.join(names)}"
    raise InputError(f"{source!r} is neither a file nor a recipe. {hint}")


def plain(value: Any) -> Any:
    """A config as dicts and lists that `read` takes back, holding nothing from the environment."""
    if isinstance(value, Section):
        value = {setting.name: getattr(value, setting.name) for setting in fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return as_written(value) if isinstance(value, str) else value


def dump(config: Section) -> str:
    return OmegaConf.to_yaml(plain(config))
