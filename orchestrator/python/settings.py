"""From Python's values to those that a YAML file could have held."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from actors.errors import InputError

_TAKES_CODE = re.compile(
    r"rewards\.[^.]+\.function|environment\.(factory|functions?)|algorithm\.(loss|advantage)"
)
_TAKES_ROWS = re.compile(r"data\.(train|eval)(\.\d+)?(\.path)?")
_ONE_OF_SOURCES = re.compile(r"data\.(train|eval)\.\d+")
_REWARDER = re.compile(r"rewards\.[^.]+")


class Store(Protocol):
    """Gives objects the names by which a config refers to them."""

    def code(self, key: str, functions: Sequence[Any]) -> list[str]: ...

    def rows(self, key: str, dataset: Any) -> str: ...


class Nowhere:
    """For reading a config without storing anything."""

    def code(self, key: str, functions: Sequence[Any]) -> list[str]:
        return [f"{key}.py:function"] * len(functions)

    def rows(self, key: str, dataset: Any) -> str:
        return key


def as_overrides(given: Mapping[str, Any], store: Store, within: str = "") -> list[tuple[str, Any]]:
    """A function in a rewarder's place replaces it. Any other value is merged into its section."""
    overrides: list[tuple[str, Any]] = []
    for name, value in given.items():
        key = f"{within}{name}"
        if key == "rewards" and isinstance(value, Mapping):
            overrides += as_overrides(value, store, "rewards.")
            continue
        if _REWARDER.fullmatch(key) and callable(value):
            overrides.append((key, None))
        overrides.append((key, as_setting(key, value, store)))
    return overrides


def as_setting(key: str, value: Any, store: Store) -> Any:
    """`key` is dotted, and empty for a whole config."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if _REWARDER.fullmatch(key):
        value = _as_rewarder(value)
    if _TAKES_CODE.fullmatch(key) and callable(value):
        return store.code(key, [value])[0]
    if _TAKES_CODE.fullmatch(key) and isinstance(value, Sequence) and any(map(callable, value)):
        # Stored together, tools go on sharing their globals.
        names = iter(store.code(key, list(filter(callable, value))))
        value = [next(names) if callable(each) else each for each in value]
    if _TAKES_ROWS.fullmatch(key) and _is_dataset(value):
        return store.rows(key, value)
    if _ONE_OF_SOURCES.fullmatch(key) and isinstance(value, Mapping) and "path" not in value:
        raise InputError(f"{key}: it has no `path`. {_advice(key)}")
    if isinstance(value, Mapping):
        return {k: as_setting(f"{key}.{k}".lstrip("."), v, store) for k, v in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes) and key != "rewards":
        return [as_setting(f"{key}.{i}", each, store) for i, each in enumerate(value)]
    raise InputError(f"{key}: cannot be of type {type(value).__name__}. {_advice(key)}")


def _as_rewarder(value: Any) -> Any:
    if callable(value):
        value = {"function": value}
    is_rule = isinstance(value, Mapping) and callable(value.get("function"))
    return {"kind": "rule", **value} if is_rule else value


def _is_dataset(value: Any) -> bool:
    import datasets

    return isinstance(value, datasets.Dataset | datasets.DatasetDict)


def _advice(key: str) -> str:
    if _TAKES_ROWS.match(key):
        return (
            "Give a path, a hub name or a datasets.Dataset, as from Dataset.from_list(list(rows))"
        )
    if key == "rewards":
        return 'Give each rewarder a name, as in rewards={"short": function}'
    if key.rpartition(".")[2] == "model":
        return "Save it with save_pretrained, beside its tokenizer, and give that folder"
    return "A setting is text, a number, a path, or a list or mapping of those"
