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
    return names_any(_cells([line], "\t"), wanted)


def read(path: Path, head: Sequence[str], wanted: Sequence[str]) -> Records:
    csv.field_size_limit(2**31 - 1)
    header_line, dialect = _find_header(head, wanted)
    tabs = dialect["delimiter"] == "\t"
    # Programs write tab-separated text with no quoting at all, and spreadsheets with it.
    if tabs and any(isinstance(cells, BadRow) for _, cells in _rows(path, header_line, dialect)):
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
        elif tabs and _is_several_rows(cells, len(names)):
            problem = 'has a " that joins it to the next row, or a cell whose lines look like rows'
            yield number, BadRow(f"{problem}. Remove the quote, or save the table as CSV")
        elif len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            advice = f"Put quotes round a cell that holds {dialect['delimiter']!r} or a line break"
            yield number, BadRow(f"needs {len(names)} cells and has {len(cells)}. {advice}")
        else:
            # A column with no heading is a saved index, or the sheet's margin.
            named = zip(names, cells, strict=False)
            yield number, {name: _value(cell) for name, cell in named if name}


def _cells(lines: Sequence[str], delimiter: str) -> list[str]:
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])


def _find_header(head: Sequence[str], wanted: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The first line that names a wanted column, below any title, and how it is delimited."""
    splits = [(i, m, _cells([line], m)) for i, line in enumerate(head) for m in _DELIMITERS]
    found = [split for split in splits if names_any(split[2], wanted)] or splits[: len(_DELIMITERS)]
    i, mark, cells = max((s for s in found if s[0] == found[0][0]), key=lambda s: len(s[2]))
    if not any(cells[1:]):  # A lone `Prompt` is a title if a whole table follows it.
        wide = (split for split in found if any(split[2][1:]))
        tables = ((j, m, c) for j, m, c in wide if len(c) == len(_cells(head[j + 1 :], m)))
        i, mark, cells = next(tables, (i, mark, cells))
    return head[i], {
        # Under a lone heading, a comma is part of the text: a semicolon locale leaves it unquoted.
        "delimiter": mark if len(cells) > 1 else _NO_DELIMITER,
        "skipinitialspace": f"{mark} " in head[i],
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


def _is_several_rows(cells: list[str], width: int) -> bool:
    """Two unpaired quotes look like one cell with line breaks, each of whose lines is a row."""
    lines = [line.split("\t") for line in "\t".join(cells).split("\n") if line]
    return len(lines) > 1 and all(len(line) == width and line[0] for line in lines)


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Files that were joined repeat their header."""
    return cells[1:] == header[1:] and cells[0].lstrip("\ufeff").lower() == header[0].lower()


def _value(cell: str) -> Any:
    if _MESSAGES.match(cell):
        for parse in (json.loads, ast.literal_eval):  # pandas writes Python's spelling
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(cell)
    return cell
