"""YAML in which a setting's type, and not the look of its value, decides what is text.

YAML alone reads `007` as 7, `12:30` as 750 and `no` as false, and the text is lost.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import yaml

# Not public. It refuses duplicate keys and endless aliases, and knows 1e-5 for a number.
from omegaconf._yaml import get_yaml_loader

from actors.errors import InputError
from actors.rewards import RewarderConfig, rewarder_class
from actors.teachers.config import TeacherConfig, teacher_class
from orchestrator.config.data import SourcesConfig
from orchestrator.config.size import names, require_shallow
from orchestrator.config.sources import Source

_OCTAL = re.compile(r"[-+]?0\d+")
_USUAL_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)?(\.\w*)?([eE][-+]?\d+)?|0x.*")
_FILES: Any = str | list[str]
"""`data_files`, in which all is text however it is nested."""


class _Unquoted(str):
    """The text of a scalar that YAML takes for a number or a truth value."""

    value: bool | int | float


def parse(text: str | bytes) -> Any:
    """A YAML document, whose scalars wait for `settle`."""

    def unquoted(loader: Any, node: yaml.ScalarNode) -> _Unquoted:
        scalar = _Unquoted(node.value)
        usual = yaml.SafeLoader.yaml_constructors[node.tag]
        scalar.value = int(scalar) if _OCTAL.fullmatch(scalar) else usual(loader, node)
        return scalar

    require_shallow(text)
    loader = get_yaml_loader()
    for kind in ("bool", "int", "float"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", unquoted)
    loader.add_constructor("tag:yaml.org,2002:value", loader.construct_yaml_str)  # A lone =
    return yaml.load(text, loader)


def parse_override(key: str, text: str, schema: type, settings: Any) -> Any:
    """The value of `key=text`. Text needs no second pair of quotes inside the shell's."""
    hint: Any = schema
    for name in names(key):
        hint = _part(hint, settings, name)
        settings = settings.get(name) if isinstance(settings, dict) else None
    if options(hint) != [str] or text.strip() in ("", "~", "null", "Null", "NULL"):
        return parse(text)
    with suppress(yaml.YAMLError):
        if text.startswith(("'", '"')) and isinstance(quoted := parse(text), str):
            return quoted
    return text


def settle(hint: Any, given: Any) -> Any:
    """The settings with each scalar as text where `hint` takes text, and else as its value."""
    if isinstance(given, list):
        return [settle(_part(hint, given, ""), item) for item in given]
    if isinstance(given, dict):
        keys = Any if hint is Any else str
        return {settle(keys, k): settle(_part(hint, given, k), v) for k, v in given.items()}
    if not isinstance(given, _Unquoted):
        return given
    # In a free-form mapping only the look can decide. Nobody writes a number as 007 or 12:30.
    odd = hint is Any and not isinstance(given.value, bool) and not _USUAL_NUMBER.fullmatch(given)
    return str(given) if odd or {str, Source} & set(options(hint)) else given.value


def options(hint: Any) -> list[Any]:
    """The types that a setting takes, apart from null."""
    if get_origin(hint) in (Union, UnionType):
        return [option for option in get_args(hint) if option is not NoneType]
    return [hint]


def _part(hint: Any, given: Any, name: str) -> Any:
    """The type of what `given`, of type `hint`, holds under `name`. Any where it is unknown."""
    if hint is RewarderConfig and isinstance(given, dict):
        with suppress(InputError):  # A wrong kind is reported with the other problems.
            hint = rewarder_class(str(given.get("kind"))).Config
    if hint is TeacherConfig:
        hint = teacher_class(given)
    if hint is Source and (isinstance(given, list) or str(name).isdecimal()):
        return Source
    if isinstance(hint, type) and issubclass(hint, SourcesConfig) and name in ("train", "eval"):
        return Source
    if hint is Source and name == "data_files":
        return _FILES
    if hint is _FILES:
        return hint
    for option in options(hint):
        if is_dataclass(option):
            return get_type_hints(option).get(name, Any)
        if get_origin(option) in (list, dict, Mapping):
            return get_args(option)[-1]
    return Any
