"""The settings that name local files."""

import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from actors.rewards import RewarderConfig
from actors.rewards.rules.builtin import RULES
from actors.settings import Section
from orchestrator.config.environment import FromEnvironment


def rewrite_files(section: Section, rewrite: Callable[[str], str]) -> None:
    """Replace each value that may be a path with `rewrite` of it, throughout a config."""
    for setting in fields(section):
        value = getattr(section, setting.name)
        # The rule `math` is no path, even beside a folder of that name.
        built_in = isinstance(section, RewarderConfig) and isinstance(value, str) and value in RULES
        if setting.metadata.get("local_file") and not built_in:
            setattr(section, setting.name, _rewritten(value, rewrite))
        for inner in value.values() if isinstance(value, dict) else [value]:
            if isinstance(inner, Section):
                rewrite_files(inner, rewrite)


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_rewritten(item, rewrite) for item in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _rewritten(value["path"], rewrite)}
    if not isinstance(value, str):
        return value
    path, colon, name = value.rpartition(":")
    found = rewrite(path) + colon + name if path.endswith(".py") else rewrite(value)
    if isinstance(value, FromEnvironment):
        return FromEnvironment.of(found, value.expression)
    return found


def locate(name: str, folders: list[Path]) -> Path | None:
    """The first of the folders that has this file. Many values are no path at all."""
    places = (folder / os.path.expanduser(name) for folder in folders if name)  # noqa: PTH111
    return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110
