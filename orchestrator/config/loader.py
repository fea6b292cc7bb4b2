"""Reading a config from YAML and overrides, and writing it back."""

import difflib
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from actors.errors import InputError
from actors.settings import Section
from orchestrator.cluster.job import job_id
from orchestrator.config.files import locate, rewrite_files
from orchestrator.config.schema import RewardsConfig, TrainConfig
from orchestrator.config.typed import build

S = TypeVar("S", bound=Section)

_PACKAGE = Path(__file__).parents[1]
# A wheel holds a copy of the repository's configs/.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"


class FromEnvironment(str):
    """Text that may be a secret, and so is written back as the expression that gave it."""

    expression: str


def load(schema: type[S], source: str, overrides: Sequence[str] = ()) -> S:
    """`source` is a YAML file or a recipe's name. An override is `dotted.key=value`."""
    path = find(source)
    settings = read(path, overrides)
    if schema is RewardsConfig:
        others = {setting.name for setting in fields(TrainConfig)} - {"rewards"}
        settings = {key: value for key, value in settings.items() if key not in others}
    config = build(schema, settings)

    def absolute(name: str) -> str:
        found = locate(name, [Path(), path.parent])
        # Each node of a Ray job has its own copy of the working directory.
        if found is None or (job_id() and not found.is_absolute()):
            return str(found or name)
        return str(found.absolute())

    rewrite_files(config, absolute)
    return config


def find(source: str) -> Path:
    for path in (Path(source).expanduser(), RECIPES / f"{source}.yaml"):
        if path.is_file():
            return path
    names = sorted(str(p.relative_to(RECIPES).with_suffix("")) for p in RECIPES.rglob("*.yaml"))
    near = difflib.get_close_matches(source, names, 1)
    hint = f"Did you mean {near[0]}?" if near else f"The recipes are {', '.join(names)}"
    raise InputError(f"{source!r} is neither a file nor a recipe. {hint}")


def read(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The file's settings with the overrides applied, and interpolations resolved."""
    where = str(path)
    try:
        with path.open("rb") as file:  # YAML finds the encoding by itself.
            merged = OmegaConf.load(file)
        if not isinstance(merged, DictConfig):
            raise InputError(f"{path}: needs sections such as `run:` at its top, not a list")
        for where in overrides:
            if "=" not in where:
                raise InputError(f"{where!r} is no override. Write key=value, as in run.steps=10")
            merged.merge_with_dotlist([where])
        where = str(path)
        settings: dict[str, Any] = _marked(
            OmegaConf.to_container(merged, resolve=True), OmegaConf.to_container(merged)
        )
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        hint = r". For a plain ${, write \${" if "nterpolation" in type(error).__name__ else ""
        raise InputError(f"{error.full_key or where}: {reason}{hint}") from None
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"{where}: not valid YAML: {' '.join(str(error).split())}") from None
    return settings


def _marked(value: Any, written: Any) -> Any:
    if isinstance(written, dict):
        return {key: _marked(value[key], written[key]) for key in value}
    if isinstance(written, list):
        return [_marked(*pair) for pair in zip(value, written, strict=True)]
    if isinstance(value, str) and "${oc.env:" in written:
        value = FromEnvironment(value)
        value.expression = written
    return value


def plain(value: Any) -> Any:
    """A config as dicts and lists that `read` takes back, holding nothing from the environment."""
    if isinstance(value, Section):
        value = {setting.name: getattr(value, setting.name) for setting in fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, FromEnvironment):
        return value.expression
    return value.replace("${", r"\${") if isinstance(value, str) else value


def dump(config: Section) -> str:
    return OmegaConf.to_yaml(plain(config))
