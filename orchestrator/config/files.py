"""The settings that name local files."""

import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from actors.config import LossConfig
from actors.rewards import RewarderConfig
from actors.rewards.rules.builtin import RULES
from actors.settings import FromEnvironment, Section
from orchestrator.config.sources import BUILDERS, matching


def rewrite_files(
    section: Section, rewrite: Callable[[str], str], folders: Sequence[Path] = (Path(),)
) -> None:
    """Replace each value that may be a path with `rewrite` of it, throughout a config.

    A pattern of local `data_files` first becomes its matches in the first of `folders` with any.
    """
    for setting in fields(section):
        value = getattr(section, setting.name)
        if setting.metadata.get("local_file") and not _is_built_in(section, value):
            setattr(section, setting.name, _rewritten(value, rewrite, folders))
        for inner in value.values() if isinstance(value, dict) else [value]:
            if isinstance(inner, Section):
                rewrite_files(inner, rewrite, folders)


def _is_built_in(section: Section, value: Any) -> bool:
    """The rule `math` and the loss `ppo` are no paths, even beside folders of those names."""
    if isinstance(section, LossConfig):
        return ":" not in value
    return isinstance(section, RewarderConfig) and isinstance(value, str) and value in RULES


def _rewritten(value: Any, rewrite: Callable[[str], str], folders: Sequence[Path]) -> Any:
    if isinstance(value, list):
        return [_rewritten(item, rewrite, folders) for item in value]
    if isinstance(value, dict) and value.get("path") in BUILDERS and value.get("data_files"):
        return value | {"data_files": _data_files(value["data_files"], rewrite, folders)}
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _rewritten(value["path"], rewrite, folders)}
    if not isinstance(value, str):
        return value
    path, colon, name = value.rpartition(":")
    found = rewrite(path) + colon + name if path.endswith(".py") else rewrite(value)
    if isinstance(value, FromEnvironment):
        return FromEnvironment.of(found, value.expression)
    return found


def _data_files(given: Any, rewrite: Callable[[str], str], folders: Sequence[Path]) -> Any:
    if isinstance(given, dict):
        return {split: _data_files(files, rewrite, folders) for split, files in given.items()}
    names: list[str] = []
    for pattern in given if isinstance(given, list) else [given]:
        found = next(filter(None, (matching(pattern, folder) for folder in folders)), [])
        # A pattern from the environment must be written back as its variable.
        names += [pattern] if isinstance(pattern, FromEnvironment) or not found else map(str, found)
    return _rewritten(names, rewrite, folders)


def locate(name: str, folders: list[Path]) -> Path | None:
    """The first of the folders that has this file. Many values are no path at all."""
    places = (folder / os.path.expanduser(name) for folder in folders if name)  # noqa: PTH111
    return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110
