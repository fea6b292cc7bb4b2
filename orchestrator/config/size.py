"""How large a config may be. A few lines of aliases or `${}` can stand for gigabytes."""

import re
import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import yaml

from actors.errors import InputError

MAX_CHARACTERS = 2**20
MAX_VALUES = 10_000
MAX_DEPTH = 32

_REFERENCE = re.compile(r"""\$\{\s*(?:oc\.(?!env)[\w.]+\s*:\s*['"]?)?(\.*)([^${}:,'"\s]*)""")
_NO_TEXT = re.compile("[\0\ud800-\udfff]")
_BRACE = re.compile(r"\$\{|\}")
_Place = tuple[Any, ...]


class TooLarge(ValueError):
    """Its message follows the name of a file or an override."""


def require_shallow(text: str | bytes) -> None:
    """Before YAML is composed, since libyaml does that by recursion and would crash."""
    if len(text) > MAX_CHARACTERS:
        raise TooLarge(f"is over the limit of {MAX_CHARACTERS >> 20} MiB. Is it a config?")
    depth = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        require_depth(depth)


def require_small(settings: Any) -> None:
    """Count what the settings come to, and stop at a limit, without building any of it."""
    characters = 0
    for count, text in enumerate(_texts(settings, settings, (), ()), 1):
        characters += len(text)
        if count > MAX_VALUES or characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values" if count > MAX_VALUES else "1 MiB of text"
            raise TooLarge(f"comes to over {limit}, with its aliases and ${{...}} written out")


def require_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise TooLarge(f"is nested deeper than the limit of {MAX_DEPTH} levels")


def _texts(root: Any, value: Any, place: _Place, way: tuple[_Place, ...]) -> Iterator[str]:
    """One for each value that `value` stands for. `way` has the places that led to it."""
    if place in way:  # OmegaConf names such a circle.
        return
    require_depth(len(way))
    yield value if isinstance(value, str) else ""
    if isinstance(value, dict | list | tuple):
        for key, item in _items(value):
            yield from _texts(root, item, (*place, key), (*way, place))
    elif isinstance(value, int) and abs(value) > sys.float_info.max:
        raise InputError(f"{_key(place)}: the number is too large")
    elif isinstance(value, str):
        if _NO_TEXT.search(value):
            raise InputError(f"{_key(place)}: holds a NUL, or bytes that are not UTF-8")
        if "${" in value:
            require_depth(max(accumulate(1 if b == "${" else -1 for b in _BRACE.findall(value))))
        for dots, path in _REFERENCE.findall(value):
            start = map(str, place[: -len(dots)] if dots else ())
            yield from _texts(root, *_follow(root, [*start, *names(path)]), (*way, place))


def _key(place: _Place) -> str:
    return ".".join(map(str, place))


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, dict) else enumerate(value))


def names(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path)


def _follow(root: Any, names: list[str]) -> tuple[Any, _Place]:
    """What a reference leads to, or the other reference that it leads through, and its place."""
    value: Any = root if names else None
    place: _Place = ()
    for name in names:
        if not isinstance(value, dict | list | tuple):
            break
        key: Any = int(name) if name.isdecimal() and name not in value else name
        try:
            value = value[key]
        except (LookupError, TypeError):
            value = None
        place += (key,)
    return value, place or (None,)
