"""Choose the reader for a file.

Text formats are parsed by the standard library. The `datasets` loaders infer one type for each
column, which turns the label "007" into 7, and they cannot name the row that is broken.
"""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.data.formats import arrow, delimited, json_rows, text
from orchestrator.data.records import BadSource, Records

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*_TEXT_SUFFIXES, ".parquet")
_NOT_DATA = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV",
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to fetch the data",
}


def suffix_of(path: Path) -> str:
    packed = path.suffix.lower() in text.UNPACKERS
    return (path.with_suffix("") if packed else path).suffix.lower()


def read_file(path: Path, wanted: Sequence[str]) -> Records:
    """A header is known by its holding one of the `wanted` columns."""
    if not path.is_file():
        raise BadSource("is a pipe or a device. Save the rows to a file first")
    with path.open("rb") as file:
        magic = file.read(32)
    if magic.startswith(b"PAR1"):
        return arrow.read_parquet(path)
    for start, problem in _NOT_DATA.items():
        if magic.startswith(start):
            raise BadSource(problem)

    suffix = suffix_of(path)
    if suffix == ".parquet":
        raise BadSource("does not hold Parquet data. Give it the ending of its real format")
    if suffix not in _TEXT_SUFFIXES:
        raise BadSource(f"has an unknown ending. Use one of {', '.join(SUFFIXES)}")

    head = text.first_lines(path)
    if not head:
        return iter(())
    if "json" in suffix or json_rows.starts(head):
        return json_rows.read(path, head, wanted)
    # Excel's "Unicode text" is a table in a .txt file.
    if suffix != ".txt" or delimited.is_header(head[0], wanted):
        return delimited.read(path, head, wanted)
    return text.read_lines(path)
