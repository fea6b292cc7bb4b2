"""What `data.train` and `data.eval` may say."""

import glob
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.settings import home_problem

BUILDERS = ("json", "csv", "parquet", "text")
"""What `datasets` takes as the path of local `data_files`. A file's ending decides its reader."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """One file, saved data set or hub name."""

    path: str
    weight: float | None = None
    """Its share of each batch, relative to the other sources' weights."""
    split: str | None = None
    """As in `datasets`: `test`, `train[:1000]` or `train[:10%]+test`. A lone file is `train`."""
    subset: str | None = None
    """A hub data set's configuration name."""
    revision: str | None = None
    """A hub data set's branch, tag or commit."""
    data_files: list[str] | dict[str, list[str]] | None = None
    """Files or glob patterns in the hub data set or the folder, or such lists by split.

    With `json`, `csv`, `parquet` or `text` as the path, they are local files anywhere.
    """
    rename: Mapping[str, str] = field(default_factory=dict)
    """From the source's name for a column to the name that the run uses."""


def parse_sources(setting: Any, key: str) -> list[Source]:
    """Read a setting that holds one source or a list of them."""
    return [_parse(entry, place) for place, entry in _entries(setting, key).items()]


def source_problems(setting: Any, key: str) -> Iterator[str]:
    """The first of each entry."""
    for place, entry in _entries(setting, key).items():
        try:
            _parse(entry, place)
        except InputError as error:
            yield str(error)


def _entries(setting: Any, key: str) -> dict[str, Any]:
    if isinstance(setting, str) or not isinstance(setting, Sequence) or not setting:
        return {key: setting}
    return {f"{key}[{index}]": entry for index, entry in enumerate(setting)}


def _parse(entry: Any, key: str) -> Source:
    if entry in ([], ()):
        raise InputError(f"{key}: the list is empty. Name at least one file")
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
    if problem := home_problem(str(given["path"])):
        raise InputError(f"{key}: {problem}")
    weight = given.get("weight", 1)
    if type(weight) not in (int, float) or not 0 < weight <= sys.float_info.max:
        raise InputError(f"{key}.weight: needs a number above 0, not {weight!r}")
    rename = given.get("rename", {})
    if not isinstance(rename, Mapping) or not all(isinstance(new, str) for new in rename.values()):
        raise InputError(f"{key}.rename: needs {{old name: new name}}, not {rename!r}")

    texts = {k: str(given[k]) for k in ("path", "split", "subset", "revision") if k in given}
    names = {str(old): new for old, new in rename.items()}
    files: Any = given.get("data_files")
    anywhere = texts["path"] in BUILDERS
    if isinstance(files, Mapping) and files:
        files = {str(k): _patterns(v, f"{key}.data_files.{k}", anywhere) for k, v in files.items()}
    elif files is not None:
        files = _patterns(files, f"{key}.data_files", anywhere)
    return Source(weight=given.get("weight"), rename=names, data_files=files, **texts)


def _patterns(given: Any, key: str, anywhere: bool) -> list[str]:
    patterns = given if isinstance(given, list) else [given]
    if not patterns or not all(each and isinstance(each, str) for each in patterns):
        raise InputError(f"{key}: needs a file, a list of files or {{split: files}}, not {given!r}")
    for pattern in patterns:
        if "://" in pattern:
            raise InputError(f"{key}: {pattern!r} is a URL. Download it, or name its hub data set")
        # Such a file would not travel with a job.
        if not anywhere and (pattern.startswith(("/", "~")) or ".." in Path(pattern).parts):
            raise InputError(
                f"{key}: {pattern!r} lies outside `path`. For files anywhere, write "
                f"one of {', '.join(BUILDERS)} as the path"
            )
    return patterns


def matching(pattern: str, folder: Path) -> list[Path]:
    """The files that one entry of `data_files` names, in order."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    if (folder / pattern).is_file():  # Its name may hold brackets.
        return [folder / pattern]
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 - it may be absolute
    return sorted(folder / name for name in names if (folder / name).is_file())
