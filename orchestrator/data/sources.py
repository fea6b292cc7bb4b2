"""What `data.train` and `data.eval` may say."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from actors.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Source:
    """One file, saved data set or hub name."""

    path: str
    weight: float | None = None
    """Its share of each batch, relative to the other sources' weights."""
    split: str | None = None
    subset: str | None = None
    """A hub data set's configuration name."""
    rename: Mapping[str, str] = field(default_factory=dict)
    """From the source's name for a column to the name that the run uses."""


def parse_sources(setting: Any, key: str) -> list[Source]:
    """Read a setting that holds one source or a list of them."""
    if isinstance(setting, str) or not isinstance(setting, Sequence):
        return [_parse(setting, key)]
    if not setting:
        raise InputError(f"{key}: the list is empty. Name at least one file")
    return [_parse(entry, f"{key}[{index}]") for index, entry in enumerate(setting)]


def _parse(entry: Any, key: str) -> Source:
    if isinstance(entry, str | os.PathLike):
        entry = {"path": entry}
    if not isinstance(entry, Mapping):
        raise InputError(f"{key}: needs a path, a hub name or {{path, weight, ...}}, not {entry!r}")

    known = [setting.name for setting in fields(Source)]
    if unknown := [name for name in entry if name not in known]:
        raise InputError(f"{key}: has no setting {unknown[0]!r}. It takes {', '.join(known)}")
    given = {name: value for name, value in entry.items() if value is not None}

    if not isinstance(given.get("path"), str | os.PathLike) or not given["path"]:
        raise InputError(f"{key}: needs a path, which is a file, a saved data set or a hub name")
    weight = given.get("weight", 1)
    if type(weight) not in (int, float) or not 0 < weight < math.inf:
        raise InputError(f"{key}.weight: needs a number above 0, not {weight!r}")
    rename = given.get("rename", {})
    if not isinstance(rename, Mapping) or not all(isinstance(new, str) for new in rename.values()):
        raise InputError(f"{key}.rename: needs {{old name: new name}}, not {rename!r}")

    texts = {name: str(given[name]) for name in ("path", "split", "subset") if name in given}
    names = {str(old): new for old, new in rename.items()}
    return Source(weight=given.get("weight"), rename=names, **texts)
