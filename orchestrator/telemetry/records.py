"""Reading a run's JSON files, which a full disk, a crash or a copy may have damaged."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NotRequired

from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12.

from actors.errors import Damaged

Line = dict[str, Any]
_SHOWN_LINES = 5


class Stepped(TypedDict):
    """What each line of every file has."""

    step: Annotated[int, Field(ge=0, lt=2**53)]


class Told(Stepped):
    """An event or a warning."""

    message: NotRequired[str | None]


STEPPED, TOLD = TypeAdapter(Stepped), TypeAdapter(Told)


def parse(text: bytes, shape: TypeAdapter[Any]) -> Any:
    """The JSON as it stands, or None if it is not of that shape."""
    with suppress(ValueError, RecursionError):
        shape.validate_python(value := json.loads(text), strict=True)
        return value
    return None


def read(path: Path, shape: TypeAdapter[Any]) -> Any:
    """A file that is written whole, so that nothing in it can be passed over."""
    if (value := parse(path.read_bytes(), shape)) is None:
        raise Damaged(f"{path} is damaged. Restore it from a copy, or remove it.")
    return value


def read_lines(
    path: Path, on_damage: Callable[[str], None] = lambda _: None, shape: TypeAdapter[Any] = STEPPED
) -> Iterator[Line]:
    """The lines that are whole. `on_damage` hears of all the others at the end."""
    if not path.is_file():
        return
    damaged = []
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if (line := parse(text, shape)) is not None:
                yield line
            elif text.strip():
                damaged.append(number)
    if damaged:
        on_damage(describe_damage(path, damaged))


def describe_damage(path: Path, lines: Iterable[int]) -> str:
    first, *others = lines
    if not others:
        return f"{path.name}: line {first} is damaged, and is passed over"
    listed = ", ".join(map(str, [first, *others][:_SHOWN_LINES]))
    more = f" and {len(others) + 1 - _SHOWN_LINES:,} more" * (len(others) >= _SHOWN_LINES)
    return f"{path.name}: lines {listed}{more} are damaged, and are passed over"
