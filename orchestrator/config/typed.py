"""From plain settings to config classes, with every problem found and named."""

import difflib
import math
from collections.abc import Iterable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass, make_dataclass
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from actors.errors import InputError
from actors.rewards import RewarderConfig, rewarder_class
from actors.settings import REQUIRED, Section

S = TypeVar("S", bound=Section)
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_TEXT = (str, str | None)


def build(schema: type[S], settings: Any) -> S:
    builder = _Builder(schema)
    config = builder.section(schema, settings, "")
    if builder.problems:
        raise InputError.listing(builder.problems)
    return cast(S, config)


def section_class(hint: Any) -> type[Section] | None:
    """The class of a setting that is itself a section, optional or not."""
    options = (hint, *get_args(hint)[:1])
    return next((o for o in options if isinstance(o, type) and issubclass(o, Section)), None)


@dataclass
class _Builder:
    """Its methods give None for what has a problem, and carry on with the rest."""

    root: type[Section]
    problems: list[str] = field(default_factory=list)

    def section(self, schema: type[Section], settings: Any, prefix: str) -> Section | None:
        if not isinstance(settings, dict):
            needed = (each for each in fields(schema) if each.default == REQUIRED)
            example = next(needed, fields(schema)[0]).name
            self._note(prefix[:-1], f"needs settings such as {{{example}: ...}}, not {settings!r}")
            return None
        before, hints, values = len(self.problems), get_type_hints(schema), {}
        unknown = [str(key) for key in settings if key not in hints]
        for key in unknown:
            self._note(prefix + key, f"no such setting. {self._suggestion(key, hints, prefix)}")
        misspelt = {_closest(key, hints) for key in unknown}
        for setting in fields(schema):
            name, key = setting.name, prefix + setting.name
            given = settings.get(name, REQUIRED)
            if is_dataclass(hints[name]) and given in (None, REQUIRED):
                if name in misspelt:
                    continue
                given = {}
            if given != REQUIRED:
                values[name] = self._value(hints[name], given, key)
                self.problems += _out_of_range(setting, values[name], key)
            elif setting.default == REQUIRED and name not in misspelt:
                self._note(key, f"this setting is needed. Add it, or pass {key}=...")
        if len(self.problems) > before:
            return None
        section = schema(**values)
        self.problems += [prefix + problem for problem in section.problems()]
        return section

    def _value(self, hint: Any, given: Any, key: str) -> Any:
        origin, inner = get_origin(hint), get_args(hint)
        if hint is Any or (given is None and type(None) in inner):
            return given
        if hint is RewarderConfig:
            return self._rewarder(given, key)
        if nested := section_class(hint):
            return self.section(nested, given, f"{key}.")
        if origin is dict and isinstance(given, dict | None):
            # Null takes a rewarder out, which an override could not do otherwise.
            named = (given or {}).items()
            kept = ((k, v) for k, v in named if v is not None or inner[1] is not RewarderConfig)
            return {str(k): self._value(inner[1], v, f"{key}.{k}") for k, v in kept}
        lists = (option for option in (hint, *inner[:1]) if get_origin(option) is list)
        if (listing := next(lists, None)) and isinstance(given, list | None):
            (item,) = get_args(listing)
            return [self._value(item, v, f"{key}[{i}]") for i, v in enumerate(given or [])]
        try:
            return _scalar(hint, given)
        except (OmegaConfBaseException, TypeError, ValueError):
            self._note(key, f"needs {_describe(hint)}, not {given!r}{_advice(hint, given)}")
            return None

    def _rewarder(self, settings: Any, key: str) -> Section | None:
        if not isinstance(settings, dict):
            self._note(key, "each rewarder has a name and settings, as in {mine: {kind: rule}}")
            return None
        if "kind" not in settings:
            self._note(f"{key}.kind", "this setting is needed: model, rule, http or judge")
            return None
        try:
            return self.section(rewarder_class(str(settings["kind"])).Config, settings, f"{key}.")
        except InputError as error:
            self._note(f"{key}.kind", str(error))
            return None

    def _suggestion(self, key: str, here: Iterable[str], prefix: str) -> str:
        if "." in key:
            section, _, rest = key.partition(".")
            return f"In a file, nest it: {section}: {{{rest}: ...}}"
        elsewhere = [
            f"{name}.{key}"
            for name, hint in get_type_hints(self.root).items()
            if (nested := section_class(hint)) and key in get_type_hints(nested)
        ]
        if near := _closest(key, here, cutoff=0.85 if elsewhere else 0.6):
            return f"Did you mean {prefix}{near}?"
        if elsewhere:
            return f"Did you mean {' or '.join(elsewhere)}?"
        return f"The settings here are {', '.join(sorted(here))}"

    def _note(self, key: str, problem: str) -> None:
        self.problems.append(f"{key}: {problem}")


def _scalar(hint: Any, given: Any) -> Any:
    """OmegaConf's conversions, less those that would change what the user meant."""
    if isinstance(given, str) and hint in _TEXT:
        return given  # As it is, since OmegaConf would look for interpolations a second time.
    if (
        (hint in _TEXT and type(given) is not int)  # YAML has turned `no` or `1.10` into another.
        or (hint is bool and type(given) is int and given not in (0, 1))
        or isinstance(given, list | dict)
        or get_origin(hint) in (list, dict)
    ):
        raise TypeError
    if isinstance(given, float) and given.is_integer() and hint in (int, int | None):
        return int(given)  # 1e4
    if type(given) is int and hint in (float, float | None):
        return float(given)
    typed = OmegaConf.structured(make_dataclass("Setting", [("value", hint)]))
    OmegaConf.update(typed, "value", str(given) if isinstance(given, str) else given)
    return typed.value


def _out_of_range(setting: Field[Any], value: Any, key: str) -> Iterator[str]:
    if value is None or "at_least" not in setting.metadata:
        return
    low, above, high = (setting.metadata[name] for name in ("at_least", "above", "at_most"))
    if isinstance(value, float) and not math.isfinite(value):
        yield f"{key}: needs a finite number, not {value}"
    elif low is not None and value < low:
        yield f"{key}: must be at least {low}, not {value}"
    elif above is not None and value <= above:
        yield f"{key}: must be above {above}, not {value}"
    elif high is not None and value > high:
        yield f"{key}: must be at most {high}, not {value}"


def _closest(word: str, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    options = list(options)
    initials = "".join(part[:1] for part in word.split("_"))  # learning_rate is lr
    if initials in options:
        return initials
    return next(iter(difflib.get_close_matches(word.lower(), options, 1, cutoff)), None)


def _advice(hint: Any, given: Any) -> str:
    if hint in _TEXT and isinstance(given, bool | float):
        return ". Put it in quotes"
    near = _closest(str(given), get_args(hint)) if get_origin(hint) is Literal else None
    return f". Did you mean {near}?" if near else ""


def _describe(hint: Any) -> str:
    origin = get_origin(hint)
    if origin is Literal:
        return "one of " + ", ".join(get_args(hint))
    if origin in (list, dict):
        return "a list, as in [a, b]" if origin is list else "a mapping, as in {a: b}"
    if origin is not None:
        options = (o for o in get_args(hint) if o is not int or float not in get_args(hint))
        return " or ".join(_describe(option) for option in options)
    return _TYPE_NAMES.get(hint, "null")
