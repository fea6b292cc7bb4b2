"""From a source to its rows: where they are, and which of them are meant."""

import lzma
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from orchestrator.config.sources import BUILDERS, Source, matching
from orchestrator.data.formats import SUFFIXES, arrow, read_file, suffix_of
from orchestrator.data.records import BadSource, Records
from orchestrator.data.splits import Files, Split, select


def read_records(source: Source, wanted: Sequence[str], held_out: bool = False) -> Records:
    """Stream a source's rows. A header is known by its holding one of the `wanted` columns."""
    try:
        splits = _open(source, partial(read_file, wanted=wanted))
        # Rows that come with no splits are `train`, as in `datasets`, yet may serve for evaluation.
        has_splits = isinstance(splits, Mapping) and not isinstance(source.data_files, list)
        named = splits if isinstance(splits, Mapping) else {"train": splits}
        yield from select(named, source.split, held_out and has_splits)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise BadSource(f"cannot be read: {error}") from error


def _open(source: Source, read: Callable[[Path], Records]) -> Mapping[str, Split] | Split:
    path = Path(source.path).expanduser()
    if source.data_files and (source.path in BUILDERS or path.is_dir()):
        _refuse(source, "names local files", "subset", "revision")
        folder = Path() if source.path in BUILDERS else path
        files = source.data_files
        listed = files if isinstance(files, dict) else {"train": files}
        return {name: Files(_found(patterns, folder), read) for name, patterns in listed.items()}
    if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        _refuse(source, "is a saved data set", "revision")
        return arrow.load_saved(path)
    if (path / "README.md").exists():
        _refuse(source, "is a local folder", "revision")
        return arrow.load_repository(str(path), source, "cannot be read as a data set's repository")
    if path.is_dir():
        raise BadSource(
            "is a folder that `save_to_disk` did not write, with no data set card. "
            "Name the files in it, as in {path: ..., data_files: '*.jsonl'}"
        )
    if path.exists():
        _refuse(source, "is one file", "subset", "revision", "data_files")
        return Files([path], read, named=False)
    if not _is_hub_name(source.path):
        raise BadSource(f"does not exist. Looked for {path.absolute()}")
    failure = "is not a local path, and did not load from the hub"
    return arrow.load_repository(source.path, source, failure)


def _refuse(source: Source, what: str, *settings: str) -> None:
    for setting in settings:
        if getattr(source, setting):
            raise BadSource(f"{what}, so it has no {setting}. Remove that setting")


def _found(patterns: Sequence[str], folder: Path) -> list[Path]:
    paths = []
    for pattern in patterns:
        if not (matches := matching(pattern, folder)):
            raise BadSource(f"has data_files {pattern!r}, which is no file in {folder.absolute()}")
        paths += matches
    return paths


def _is_hub_name(name: str) -> bool:
    """A mistyped local path must not be sent to the hub."""
    path = Path(name)
    return (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
        and suffix_of(path) not in SUFFIXES
        and not path.parent.exists()
    )
