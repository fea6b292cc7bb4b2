"""From plain settings to config classes, with every problem found and named."""

import difflib
import math
from collections.abc import Iterable, Iterator
from dataclasses import Field, fields, is_dataclass, make_dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from actors.errors import InputError
from actors.rewards import RewarderConfig, rewarder_class
from actors.settings import REQUIRED, Section

S = TypeVar("S", bound=Section)
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def build(schema: type[S], settings: Any) -> S:
    problems: list[str] = []
    config = _section(schema, settings, "", problems)
    if problems:
        raise InputError.listing(problems)
    return config  # type: ignore[no-any-return]


def _section(schema: type[Section], settings: Any, prefix: str, problems: list[str]) -> Any:
    if not isinstance(settings, dict):
        example = fields(schema)[0].name
        problems.append(
            f"{prefix[:-1]}: needs settings such as {{{example}: ...}}, not {settings!r}"
        )
        return None
    before, hints, values = len(problems), get_type_hints(schema), {}
    unknown = [key for key in settings if key not in hints]
    for key in unknown:
        problems.append(f"{prefix}{key}: no such setting. {_suggestion(str(key), schema, prefix)}")
    for setting in fields(schema):
        name, key = setting.name, prefix + setting.name
        given = settings.get(name, REQUIRED)
        if is_dataclass(hints[name]) and given in (None, REQUIRED):
            given = {}
        if given != REQUIRED:
            values[name] = _value(hints[name], given, key, problems)
            problems += _out_of_range(setting, values[name], key)
        elif setting.default == REQUIRED and not _closest(name, map(str, unknown)):
            problems.append(f"{key}: this setting is needed. Add it, or pass {key}=...")
    if len(problems) > before:
        return None
    section = schema(**values)
    problems += [prefix + problem for problem in section.problems()]
    return section


def _value(hint: Any, given: Any, key: str, problems: list[str]) -> Any:
    if hint == dict[str, RewarderConfig] and isinstance(given, dict):
        # Null takes a rewarder out, which an override could not do otherwise.
        named = ((str(name), each) for name, each in given.items() if each is not None)
        return {name: _rewarder(each, f"{key}.{name}", problems) for name, each in named}
    nested = next((each for each in (hint, *get_args(hint)[:1]) if is_dataclass(each)), None)
    if nested:
        return None if given is None else _section(nested, given, f"{key}.", problems)  # type: ignore[arg-type]
    if hint is Any or (isinstance(given, str) and hint in (str, str | None)):
        return given  # As it is, since OmegaConf would look for interpolations a second time.
    try:
        typed = OmegaConf.structured(make_dataclass("Setting", [("value", hint)]))
        typed.value = given
        return OmegaConf.to_container(typed)["value"] if hint != dict[str, Any] else dict(given)  # type: ignore[index, call-overload]
    except (OmegaConfBaseException, TypeError, ValueError):
        problems.append(f"{key}: needs {_describe(hint)}, not {given!r}{_near_choice(hint, given)}")
        return None


def _rewarder(settings: Any, key: str, problems: list[str]) -> Any:
    if not isinstance(settings, dict) or "kind" not in settings:
        problems.append(f"{key}.kind: this setting is needed: model, rule, http or judge")
        return None
    try:
        return _section(rewarder_class(str(settings["kind"])).Config, settings, f"{key}.", problems)
    except InputError as error:
        problems.append(f"{key}.kind: {error}")
        return None


def _out_of_range(setting: Field[Any], value: Any, key: str) -> Iterator[str]:
    if value is None or "at_least" not in setting.metadata:
        return
    low, above, high = (setting.metadata[name] for name in ("at_least", "above", "at_most"))
    if not math.isfinite(value):
        yield f"{key}: needs a finite number, not {value}"
    elif low is not None and value < low:
        yield f"{key}: must be at least {low}, not {value}"
    elif above is not None and value <= above:
        yield f"{key}: must be above {above}, not {value}"
    elif high is not None and value > high:
        yield f"{key}: must be at most {high}, not {value}"


def _suggestion(key: str, schema: type[Section], prefix: str) -> str:
    hints = get_type_hints(schema)
    if near := _closest(key, hints):
        return f"Did you mean {prefix}{near}?"
    for name, hint in hints.items():
        if is_dataclass(hint) and key in get_type_hints(hint):
            return f"Did you mean {prefix}{name}.{key}?"
    return f"The settings here are {', '.join(sorted(hints))}"


def _closest(word: str, options: Iterable[str]) -> str | None:
    options = list(options)
    initials = "".join(part[:1] for part in word.split("_"))  # learning_rate is lr
    if initials in options:
        return initials
    return next(iter(difflib.get_close_matches(word.lower(), options, 1)), None)


def _near_choice(hint: Any, given: Any) -> str:
    near = _closest(str(given), get_args(hint)) if get_origin(hint) is Literal else None
    return f". Did you mean {near}?" if near else ""


def _describe(hint: Any) -> str:
    origin = get_origin(hint)
    if origin is Literal:
        return "one of " + ", ".join(get_args(hint))
    if origin in (list, dict):
        return "a list, as in [a, b]" if origin is list else "a mapping, as in {a: b}"
    if origin is not None:
        return " or ".join(_describe(option) for option in get_args(hint))
    return _TYPE_NAMES.get(hint, "null")
