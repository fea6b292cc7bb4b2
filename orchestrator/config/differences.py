"""How one config differs from another, key by key."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from actors.settings import Section
from orchestrator.config.loader import plain

_SHOWN_CHARACTERS = 200
_NAMING = ("kind", "function", "model", "url", "base_url")
"""Enough to tell one role from another."""


class Difference(NamedTuple):
    before: Any
    after: Any
    """As `plain` gives them, and so without any secret. None for what is not there."""


def differences(before: Section, after: Section) -> dict[str, Difference]:
    """By dotted key. A rewarder that comes, goes or changes its kind is one difference."""
    return dict(_between("", before, after))


def describe(found: Mapping[str, Difference]) -> list[str]:
    return [
        f"{key}: {_shown(before)} -> {_shown(after)}"
        for key, (before, after) in found.items()
        if not key.endswith(".version") or len(found) == 1
    ]


def _between(key: str, before: Any, after: Any) -> Iterator[tuple[str, Difference]]:
    if isinstance(before, Section) and type(before) is type(after):
        before, after = vars(before), vars(after)
    elif key not in ("rewards", "teachers"):
        if plain(before) != plain(after):
            yield key, Difference(plain(before), plain(after))
        return
    for name in before | after:
        yield from _between(f"{key}.{name}".lstrip("."), before.get(name), after.get(name))


def _shown(value: Any) -> str:
    if isinstance(value, dict) and (named := [k for k in _NAMING if value.get(k)]):
        value = " ".join(str(value[key]) for key in named)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
