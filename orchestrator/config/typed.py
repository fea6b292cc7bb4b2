"""From plain settings to config classes, with every problem found and named."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import Field as Setting
from dataclasses import dataclass, field, fields, is_dataclass
from enum import EnumType
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from pydantic import Field, PydanticSchemaGenerationError, TypeAdapter, ValidationError

from actors.errors import InputError
from actors.rewards import RewarderConfig, rewarder_class
from actors.settings import REQUIRED, Section
from actors.teachers.config import LocalTeacherConfig, TeacherConfig, teacher_class, without_server
from orchestrator.config.scalars import options
from orchestrator.config.schema import TrainConfig
from orchestrator.config.spelling import meant

S = TypeVar("S", bound=Section)
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list, as in [a, b]",
    dict: "a mapping, as in {a: b}",
    type(None): "null",
}
_OUT_OF_RANGE = {
    "greater_than_equal": "must be at least {ge}",
    "greater_than": "must be above {gt}",
    "less_than_equal": "must be at most {le}",
    "finite_number": "needs a finite number",
}


_SHOWN_CHARACTERS = 200
_FAULTY: Any = object()
"""In place of a value that has a problem."""
_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def build(schema: type[S], settings: Any, known: Mapping[str, str] | None = None) -> S:
    """`known` has the problems that reading the settings has shown, by key."""
    builder = _Builder(schema, list((known or {}).values()), set(known or ()))
    if schema is TrainConfig:
        settings = TrainConfig.with_implied(settings)
    config = builder.section(schema, settings, "")
    if builder.problems:
        raise InputError.listing(builder.problems)
    return cast(S, config)


def section_class(hint: Any) -> type[Section] | None:
    """The class of a setting that is itself a section, optional or not."""
    return next((o for o in options(hint) if isinstance(o, type) and issubclass(o, Section)), None)


@dataclass
class _Builder:
    """It carries on past a problem, with the setting's default, to find the others too."""

    root: type[Section]
    problems: list[str] = field(default_factory=list)
    faulty: set[str] = field(default_factory=set)
    """The keys whose values cannot be used."""

    def section(self, schema: type[Section], settings: Any, prefix: str) -> Any:
        if not isinstance(settings, dict):
            needed = (each for each in fields(schema) if each.default == REQUIRED)
            example = next(needed, fields(schema)[0]).name
            need = f"needs settings such as {{{example}: ...}}"
            return self._note(prefix[:-1], f"{need}, not {_shown(settings)}")
        settings, hints, values = self._respelt(schema, settings, prefix), _hints(schema), {}
        for setting in fields(schema):
            name, key = setting.name, prefix + setting.name
            given = settings.get(name, REQUIRED)
            if is_dataclass(hints[name]) and given in (None, REQUIRED):
                given = {}
            if given != REQUIRED:
                values[name] = self._value(hints[name], given, key, **_bounds(setting))
            elif setting.default == REQUIRED:
                self._note(key, f"this setting is needed. Add it, or pass {key}=...")
        faulty = [key.removeprefix(prefix) for key in self.faulty if key.startswith(prefix)]
        about_faulty = re.compile("|".join(rf"\b{re.escape(key)}\b" for key in faulty) or "(?!)")
        # A section's own rules expect every value to be there, and may fail if one is not.
        with suppress(*[Exception] * bool(faulty)):
            section = schema(**{k: v for k, v in values.items() if v is not _FAULTY})
            self.problems += (prefix + p for p in section.problems() if not about_faulty.search(p))
            return section
        return _FAULTY

    def _respelt(self, schema: type[Section], settings: dict[Any, Any], prefix: str) -> Any:
        """Names each unknown key. Its value is then checked under the key that was meant."""
        known = {key: value for key, value in settings.items() if key in _hints(schema)}
        for key, value in settings.items():
            if key in _hints(schema):
                continue
            typed = str(key)[:_SHOWN_CHARACTERS]
            near = next((n for n in meant(typed, _hints(schema)) if _takes(schema, n, value)), "")
            elsewhere = list(self._places(typed, value))
            if "." in typed:
                section, _, rest = typed.partition(".")
                advice = f"In a file, nest it: {section}: {{{rest}: ...}}"
            elif near or elsewhere:
                advice = f"Did you mean {' or '.join([prefix + near] * bool(near) + elsewhere)}?"
            else:
                advice = f"The settings here are {', '.join(sorted(_hints(schema)))}"
            self.problems.append(f"{prefix}{typed}: no such setting. {advice}")
            if near and not elsewhere:
                known.setdefault(near, value)
        return known

    def _places(self, name: str, value: Any) -> Iterator[str]:
        """The keys of that name in the top sections."""
        sections = {f"{key}.": section_class(hint) for key, hint in _hints(self.root).items()}
        for prefix, schema in {"": self.root, **sections}.items():
            if schema and name in _hints(schema) and _takes(schema, name, value):
                yield prefix + name

    def _value(self, hint: Any, given: Any, key: str, **bounds: Any) -> Any:
        origin, inner = get_origin(hint), get_args(hint)
        if hint is Any or (given is None and type(None) in inner):
            return given
        if hint is RewarderConfig:
            return self._rewarder(given, key)
        if hint is TeacherConfig:
            return self._teacher(given, key)
        if (nested := section_class(hint)) and (isinstance(given, dict) or str not in inner):
            return self.section(nested, given, f"{key}.")
        if origin is dict and isinstance(given, dict | None):
            # Null takes a rewarder or a teacher out, which an override could not do otherwise.
            named = (given or {}).items()
            kept = ((k, v) for k, v in named if v is not None or not section_class(inner[1]))
            items = {str(k): self._value(inner[1], v, f"{key}.{k}") for k, v in kept}
            return self._whole(items, items.values(), key)
        if get_origin(listing := options(hint)[0]) is list and isinstance(given, list | None):
            (item,) = get_args(listing)
            entries = [self._value(item, v, f"{key}[{i}]") for i, v in enumerate(given or [])]
            return self._whole(entries, entries, key)
        try:
            return _scalar(hint, given, bounds)
        except ValidationError as error:
            limit = _OUT_OF_RANGE.get(error.errors()[0]["type"], "").format(**bounds)
        except (TypeError, PydanticSchemaGenerationError):
            limit = ""
        need = limit or f"needs {_describe(hint)}"
        return self._note(key, f"{need}, not {_shown(given)}{_advice(hint, given)}")

    def _whole(self, collection: Any, parts: Iterable[Any], key: str) -> Any:
        if all(part is not _FAULTY for part in parts):
            return collection
        self.faulty.add(key)
        return _FAULTY

    def _rewarder(self, settings: Any, key: str) -> Any:
        if not isinstance(settings, dict):
            example = "{mine: {kind: rule}}"
            return self._note(key, f"each rewarder has a name and settings, as in {example}")
        if "kind" not in settings:
            return self._note(f"{key}.kind", "this setting is needed: model, rule, http or judge")
        kind = settings["kind"] if isinstance(settings["kind"], str) else str(settings["kind"])
        try:
            return self.section(rewarder_class(kind).Config, settings, f"{key}.")
        except InputError as error:
            return self._note(f"{key}.kind", str(error))

    def _teacher(self, settings: Any, key: str) -> Any:
        schema = teacher_class(settings)
        if schema is LocalTeacherConfig and isinstance(settings, dict):
            settings, problems = without_server(settings)
            self.problems += [f"{key}.{problem}" for problem in problems]
        return self.section(schema, settings, f"{key}.")

    def _note(self, key: str, problem: str) -> Any:
        """Once for each key."""
        if key not in self.faulty:
            self.faulty.add(key)
            self.problems.append(f"{key}: {problem}")
        return _FAULTY


def _bounds(setting: Setting[Any]) -> dict[str, Any]:
    return dict(setting.metadata.get("bounds", {}))


def _takes(schema: type[Section], name: str, value: Any) -> bool:
    """Whether the value is of that setting's type, and within its range."""
    hint = _hints(schema)[name]
    if isinstance(value, dict):
        return hint is Any or get_origin(hint) is dict or section_class(hint) is not None
    if hint is Any or options(hint) == [str]:
        return isinstance(value, str | list if hint is Any else str)
    bounds = _bounds(next(each for each in fields(schema) if each.name == name))
    return _Builder(schema)._value(hint, value, name, **bounds) is not _FAULTY


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _scalar(hint: Any, given: Any, bounds: dict[str, Any]) -> Any:
    """pydantic's conversion and range check, after the cases in which a config needs another."""
    kinds = options(hint)
    if isinstance(given, list | dict) and hint not in (list, dict):
        raise TypeError
    if isinstance(given, str) and str in kinds:
        return given  # pydantic's copy would lose the mark of text from the environment.
    if type(given) is int and kinds == [str]:
        return str(given)
    if isinstance(given, str) and kinds == [bool] and given.strip().removeprefix("-").isdecimal():
        return int(given) != 0  # As in DEBUG=2.
    if isinstance(given, float) and kinds == [int] and given.is_integer():
        given = int(given)  # pydantic stops at 64 bits.
    if isinstance(enum := kinds[0], EnumType):  # By name too, which is how OmegaConf dumps it.
        given = enum.__members__.get(str(given).removeprefix(f"{enum.__name__}."), given)
    adapter: TypeAdapter[Any] = TypeAdapter(Annotated[hint, Field(**bounds)])
    return adapter.validate_python(given, strict=isinstance(given, bool))  # True is no number.


def _advice(hint: Any, given: Any) -> str:
    if options(hint) == [str] and isinstance(given, bool | float):
        return ". Put it in quotes"
    near = meant(str(given)[:_SHOWN_CHARACTERS], _choices(hint))
    return f". Did you mean {near[0]}?" if near else ""


def _choices(hint: Any) -> list[str]:
    if isinstance(hint, EnumType):
        return list(hint.__members__)
    kind, *others = options(hint)
    return list(map(str, get_args(kind))) if get_origin(kind) is Literal and not others else []


def _describe(hint: Any) -> str:
    origin, inner = get_origin(hint), get_args(hint)
    if choices := _choices(hint):
        return "one of " + ", ".join(choices)
    if options(hint) != [hint]:
        return " or ".join(_describe(o) for o in inner if o is not int or float not in inner)
    return _TYPE_NAMES.get(dict if section_class(hint) else origin or hint, f"a {hint.__name__}")
