"""The local files behind a setting, as something that can travel and be kept in a run folder.

A bundle is named after its content, as in `files/0123456789abcdef/rules.py`. So an edited rule is
another setting, and no bundle is ever overwritten.
"""

import re
import secrets
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from actors.rewards.rules import imports
from actors.settings import FromEnvironment, Section
from orchestrator.config.files import locate, rewrite_files
from orchestrator.config.job import job_id

S = TypeVar("S", bound=Section)
Files = Mapping[str, bytes]
"""By their paths in a run folder."""

LIMIT_MIB = 64
"""Ray's dashboard takes at most 100, and keeps them in memory."""
_BUNDLE = re.compile(r"files/[0-9a-f]{16}(?=/)")


class Sources(NamedTuple):
    """A file or folder, and the files under `root` that it needs."""

    path: Path
    root: Path
    members: list[Path]


def file_sources(setting: str) -> Sources | None:
    if (found := locate(setting, [Path()])) is None:
        return None
    path = found.resolve() if found.is_dir() else found.absolute()
    if path.suffix != ".py":
        return _under(path.parent, path, _contents(path))
    path = path.resolve()  # A rule imports the neighbours of the real file.
    root = imports.root_of(path)
    return _under(root, path, imports.sources([path], [path.parent, root]))


def module_sources(setting: str) -> Sources | None:
    """Of `module:name`, if that module is in the working directory."""
    named = re.fullmatch(r"(\w+)[\w.]*:[\w.]+", setting)
    if not (named and (files := [each.absolute() for each in imports.module(Path(), named[1])])):
        return None
    return _under(here := Path.cwd(), files[0], imports.sources(files, [here]))


def bundle(setting: str) -> tuple[str, Files]:
    """What stands for the setting in a run folder that has these files.

    Without any, it is no local path, or one that is too large and is now absolute.
    """
    module = module_sources(setting)
    if not (sources := module or file_sources(setting)):
        return setting, {}
    if sum(path.stat().st_size for path in sources.members) > LIMIT_MIB * 2**20:
        return setting if module else str(sources.path), {}
    files = {str(path.relative_to(sources.root)): path.read_bytes() for path in sources.members}
    entry = str(sources.path.relative_to(sources.root))
    if module:  # A file's folder is on the path of imports, so one at the top finds the module.
        name, _, function = setting.partition(":")
        files[entry := f"from_{name}.py"] = (
            f"from {name} import {function.split('.')[0]}\n".encode()
        )
        entry += f":{function}"
    digest = xxhash.xxh3_64()
    for name, content in files.items():
        digest.update(f"{name} {len(content)} ".encode(errors="replace") + content)
    folder = f"files/{digest.hexdigest()}"
    return f"{folder}/{entry}", {f"{folder}/{name}": content for name, content in files.items()}


def unpack(files: Files, folder: Path) -> set[Path]:
    """Returns the bundles that are new there. Other processes may be writing the same ones."""
    new = set()
    for name, content in files.items():
        if not (named := _BUNDLE.match(name)) or ".." in Path(name).parts:
            raise ValueError(f"{name!r} is in no bundle")
        if not (folder / named[0]).exists():
            new.add(folder / named[0])
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial := path.with_name(f".{secrets.token_hex(8)}")).write_bytes(content)
            partial.replace(path)
    return new


def bundles_of(section: Section, folder: Path) -> Files:
    """The files of the run folder's bundles that these settings name."""
    files: dict[str, bytes] = {}

    def collect(setting: str) -> str:
        if named := _BUNDLE.match(_inside(setting, folder)):
            paths = _contents(folder / named[0])
            kept = (path for path in paths if "__pycache__" not in path.parts)
            files.update({str(path.relative_to(folder)): path.read_bytes() for path in kept})
        return setting

    rewrite_files(deepcopy(section), collect)
    return files


def anchor(section: Section, folder: Path) -> None:
    """Make the paths of bundles absolute."""
    rewrite_files(section, lambda name: str(folder / name) if _BUNDLE.match(name) else name)


def relative(section: S, folder: Path) -> S:
    """A copy for a file in the run folder, which then still finds its bundles when it has moved."""
    rewrite_files(section := deepcopy(section), lambda name: _inside(name, folder))
    return section


def lasting(section: S, folder: Path, kept: dict[str, str]) -> S:
    """As `relative`. A job's own files go when it ends, so they become bundles too.

    `kept` has what stands for each of those so far, and grows.
    """

    def keep(setting: str) -> str:
        if isinstance(setting, FromEnvironment) or Path(setting).is_absolute():
            return setting
        if setting not in kept:
            kept[setting], files = bundle(setting)
            unpack(files, folder)
        return kept[setting]

    if job_id():
        rewrite_files(section := deepcopy(section), keep)
    return relative(section, folder)


def _inside(setting: str, folder: Path) -> str:
    name = setting.removeprefix(f"{folder}/")
    return name if _BUNDLE.match(name) else setting


def _under(root: Path, path: Path, members: set[Path]) -> Sources:
    return Sources(path, root, sorted(each for each in members if each.is_relative_to(root)))


def _contents(path: Path) -> set[Path]:
    """The file itself, or a folder's files but for the hidden ones."""
    if not path.is_dir():
        return {path} if path.is_file() else set()
    return {
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
    }
