"""CSV and TSV. Every cell stays text, but for one that spells a list of messages."""

import ast
import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.data.formats.text import open_text
from orchestrator.data.records import BadRow, BadSource, Records, fold, names_any

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def is_header(line: str, wanted: Sequence[str]) -> bool:
    """Whether a line of a .txt file is the header of a tab-separated table."""
    return names_any(_cells(line, "\t"), wanted)


def read(path: Path, head: Sequence[str], wanted: Sequence[str]) -> Records:
    csv.field_size_limit(2**31 - 1)
    header_line, dialect = _find_header(head, wanted)
    # Programs write tab-separated text with no quoting at all, and spreadsheets with it.
    if dialect["delimiter"] == "\t" and not _quotes_balance(path, header_line, dialect):
        dialect["quoting"] = csv.QUOTE_NONE

    rows = _rows(path, header_line, dialect)
    _, header = next(rows)
    if isinstance(header, BadRow):
        raise BadSource(f"has a header that {header}")
    names = [fold(name) for name in header]
    while names and not names[-1]:
        names.pop()
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BadSource(f"has two columns called {twice[0]!r}. Rename one")

    for number, cells in rows:
        if isinstance(cells, BadRow):
            yield number, cells
        elif not "".join(cells).strip().strip("\x1a") or _repeats(cells, header):
            continue
        elif len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            advice = f"Put quotes round a cell that holds {dialect['delimiter']!r} or a line break"
            yield number, BadRow(f"needs {len(names)} cells and has {len(cells)}. {advice}")
        else:
            # A column with no heading is a saved index, or the sheet's margin.
            named = zip(names, cells, strict=False)
            yield number, {name: _value(cell) for name, cell in named if name}


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _find_header(head: Sequence[str], wanted: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The first line that names a wanted column, below any title, and how it is delimited."""
    splits = [(line, mark, _cells(line, mark)) for line in head for mark in _DELIMITERS]
    found = [split for split in splits if names_any(split[2], wanted)] or splits
    line = found[0][0]
    _, mark, cells = max((s for s in found if s[0] == line), key=lambda split: len(split[2]))
    return line, {
        # Under a lone heading, a comma is part of the text: a semicolon locale leaves it unquoted.
        "delimiter": mark if len(cells) > 1 else _NO_DELIMITER,
        "skipinitialspace": f"{mark} " in line,
    }


def _rows(
    path: Path, header_line: str, dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """The header and the rows below it, numbered as a spreadsheet numbers them."""
    with open_text(path) as file:
        number = next((n for n, line in enumerate(file) if line.rstrip("\n") == header_line), 0)
        file.seek(0)
        for _ in range(number):
            next(file)
        reader = csv.reader(file, strict=True, **dialect)
        while True:
            number += 1
            try:
                yield number, next(reader)
            except StopIteration:
                return
            except csv.Error:
                yield number, BadRow('has a stray quote. Quote the cell, and write " as "" in it')


def _quotes_balance(path: Path, header_line: str, dialect: dict[str, Any]) -> bool:
    return not any(isinstance(cells, BadRow) for _, cells in _rows(path, header_line, dialect))


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Files that were joined repeat their header."""
    return cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]


def _value(cell: str) -> Any:
    if _MESSAGES.match(cell):
        for parse in (json.loads, ast.literal_eval):  # pandas writes Python's spelling
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(cell)
    return cell
