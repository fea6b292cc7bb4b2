"""Choose the reader for a source.

Text formats are parsed by the standard library. The `datasets` loaders infer one type for each
column, which turns the label "007" into 7, and they cannot name the row that is broken.
"""

import lzma
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from orchestrator.data.formats import arrow, delimited, json_rows, text
from orchestrator.data.records import BadSource, Records
from orchestrator.data.sources import Source

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".txt")
_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet")
_NOT_DATA = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV",
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to fetch the data",
}


def read_records(source: Source, wanted: Sequence[str], held_out: bool = False) -> Records:
    """Stream a source's rows. A header is known by its holding one of the `wanted` columns."""
    path = Path(source.path).expanduser()
    try:
        if path.is_dir():
            yield from arrow.read_saved(path, source, held_out)
        elif path.exists():
            if source.split or source.subset:
                raise BadSource("is one file, so it has no split or subset. Remove that setting")
            yield from _read_file(path, wanted)
        elif _is_hub_name(source.path):
            yield from arrow.read_hub(source, held_out)
        else:
            raise BadSource(f"does not exist. Looked for {path.absolute()}")
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise BadSource(f"cannot be read: {error}") from error


def _is_hub_name(name: str) -> bool:
    """A mistyped local path must not be sent to the hub."""
    path = Path(name)
    return (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
        and _suffix(path) not in _SUFFIXES
        and not path.parent.exists()
    )


def _suffix(path: Path) -> str:
    packed = path.suffix.lower() in text.UNPACKERS
    return (path.with_suffix("") if packed else path).suffix.lower()


def _read_file(path: Path, wanted: Sequence[str]) -> Records:
    if not path.is_file():
        raise BadSource("is a pipe or a device. Save the rows to a file first")
    with path.open("rb") as file:
        magic = file.read(32)
    if magic.startswith(b"PAR1"):
        return arrow.read_parquet(path)
    for start, problem in _NOT_DATA.items():
        if magic.startswith(start):
            raise BadSource(problem)

    suffix = _suffix(path)
    if suffix == ".parquet":
        raise BadSource("does not hold Parquet data. Give it the ending of its real format")
    if suffix not in _TEXT_SUFFIXES:
        raise BadSource(f"has an unknown ending. Use one of {', '.join(_SUFFIXES)}")

    head = text.first_lines(path)
    if not head:
        return iter(())
    if "json" in suffix or json_rows.starts(head):
        return json_rows.read(path, head, wanted)
    # Excel's "Unicode text" is a table in a .txt file.
    if suffix != ".txt" or delimited.is_header(head[0], wanted):
        return delimited.read(path, head, wanted)
    return text.read_lines(path)
