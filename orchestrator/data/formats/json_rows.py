"""JSON lines and JSON documents. Either may have the other's file ending."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from orchestrator.data.formats.text import open_text
from orchestrator.data.limits import too_deep
from orchestrator.data.records import BadRow, BadSource, Records, names_any

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_CHUNK_CHARACTERS = 1 << 20


def starts(head: Sequence[str]) -> bool:
    """Whether these first lines are JSON objects, whatever the file is called."""
    return all(isinstance(_parse_line(line), dict) for line in head)


def read(path: Path, head: Sequence[str], wanted: Sequence[str]) -> Records:
    with open_text(path) as file:
        yield from _lines(file) if _is_lines(head) else enumerate(_document(file, wanted), 1)


def _is_lines(head: Sequence[str]) -> bool:
    if len(head) == 1:
        return False
    if not isinstance(_parse_line(head[0]), BadRow):
        return True
    # A broken first row, unless it opens a document: then the next is no row of its own.
    return not head[0].lstrip().startswith("[") and head[1].startswith("{")


def _lines(file: IO[str]) -> Records:
    for number, line in enumerate(file, 1):
        if line := line.strip().strip("\ufeff\x1a"):
            yield number, _parse_line(line)


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line.rstrip().removesuffix(","))
    except json.JSONDecodeError as error:
        return BadRow(f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    except RecursionError:
        return too_deep()
    except ValueError as error:
        return BadRow(f"cannot be read as JSON: {error}")


def _document(file: IO[str], wanted: Sequence[str]) -> Iterator[Any]:
    values = _values(file)
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(first[0], dict):
        return iter(_rows_of(first[0], wanted))
    return chain(first, values)


def _rows_of(document: dict[str, Any], wanted: Sequence[str]) -> list[Any]:
    """A lone object wraps a list of rows, or holds whole columns, or is itself the only row."""
    if not names_any(document, wanted):
        lists = {name: value for name, value in document.items() if isinstance(value, list)}
        if len(lists) > 1:
            raise BadSource(f"holds several lists, {list(lists)}. Save the one to use on its own")
        only = next(iter(lists.values()), [])
        is_rows = len(document) == 1 or any(isinstance(item, dict) for item in only)
        return only if only and is_rows and not _is_conversation(only) else [document]

    # pandas writes each column as {"0": ..., "1": ...}.
    columns = [
        list(column.values())
        if isinstance(column, dict) and all(map(str.isdigit, column))
        else column
        for column in document.values()
    ]
    if all(isinstance(column, list) and not _is_conversation(column) for column in columns):
        if len(set(map(len, columns))) > 1:
            raise BadSource("holds columns of different lengths. Write one object for each row")
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return [document]


def _is_conversation(items: list[Any]) -> bool:
    return any(isinstance(item, dict) and ("role" in item or "from" in item) for item in items[:1])


def _values(file: IO[str]) -> Iterator[Any]:
    """The items of a top-level array, or values that follow each other, in bounded memory."""
    decoder = json.JSONDecoder()
    buffer, at, lines_before = "", 0, 0
    in_array = False
    while True:
        at = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, at = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            # The value may only be incomplete. Doubling keeps a huge one linear.
            if more := file.read(max(_CHUNK_CHARACTERS, len(buffer) - at)):
                lines_before += buffer.count("\n", 0, at)
                buffer, at = buffer[at:] + more, 0
            elif at < len(buffer):
                where = f"line {lines_before + error.lineno}"
                problem = error.msg.removesuffix(" at")
                raise BadSource(f"is not valid JSON: {problem} at {where}") from error
            elif in_array:
                raise BadSource("ends before its closing bracket. Was it cut short?") from error
            else:
                return
        except RecursionError:
            yield too_deep()
            return
        except ValueError as error:
            raise BadSource(f"cannot be read as JSON: {error}") from error
        else:
            yield value
