"""From plain settings to config classes, with every problem found and named."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass, field, fields, is_dataclass
from enum import EnumType
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from pydantic import Field, PydanticSchemaGenerationError, TypeAdapter, ValidationError

from actors.errors import InputError
from actors.rewards import RewarderConfig, rewarder_class
from actors.settings import REQUIRED, Section
from actors.teachers.config import LocalTeacherConfig, TeacherConfig, teacher_class, without_server
from orchestrator.config.scalars import options
from orchestrator.config.schema import TrainConfig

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


def build(schema: type[S], settings: Any) -> S:
    builder = _Builder(schema)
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
                bounds = setting.metadata.get("bounds", {})
                values[name] = self._value(hints[name], given, key, **bounds)
            elif setting.default == REQUIRED and name not in misspelt:
                self._note(key, f"this setting is needed. Add it, or pass {key}=...")
        if len(self.problems) > before:
            return None
        section = schema(**values)
        self.problems += [prefix + problem for problem in section.problems()]
        return section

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
            return {str(k): self._value(inner[1], v, f"{key}.{k}") for k, v in kept}
        if get_origin(listing := options(hint)[0]) is list and isinstance(given, list | None):
            (item,) = get_args(listing)
            return [self._value(item, v, f"{key}[{i}]") for i, v in enumerate(given or [])]
        try:
            return _scalar(hint, given, bounds)
        except ValidationError as error:
            limit = _OUT_OF_RANGE.get(error.errors()[0]["type"], "").format(**bounds)
        except (TypeError, PydanticSchemaGenerationError):
            limit = ""
        need = limit or f"needs {_describe(hint)}"
        self._note(key, f"{need}, not {given!r}{_advice(hint, given)}")
        return None

    def _rewarder(self, settings: Any, key: str) -> Section | None:
        if not isinstance(settings, dict):
            self._note(key, "each rewarder has a name and settings, as in {mine: {kind: rule}}")
            return None
        if "kind" not in settings:
            self._note(f"{key}.kind", "this setting is needed: model, rule, http or judge")
            return None
        kind = settings["kind"] if isinstance(settings["kind"], str) else str(settings["kind"])
        try:
            return self.section(rewarder_class(kind).Config, settings, f"{key}.")
        except InputError as error:
            self._note(f"{key}.kind", str(error))
            return None

    def _teacher(self, settings: Any, key: str) -> Section | None:
        schema = teacher_class(settings)
        if schema is LocalTeacherConfig and isinstance(settings, dict):
            settings, problems = without_server(settings)
            self.problems += [f"{key}.{problem}" for problem in problems]
        return self.section(schema, settings, f"{key}.")

    def _suggestion(self, key: str, here: Collection[str], prefix: str) -> str:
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


def _closest(word: str, choices: Collection[str], cutoff: float = 0.6) -> str | None:
    initials = "".join(part[:1] for part in word.split("_"))  # learning_rate is lr
    if initials in choices:
        return initials
    return next(iter(difflib.get_close_matches(word.lower(), choices, 1, cutoff)), None)


def _advice(hint: Any, given: Any) -> str:
    if options(hint) == [str] and isinstance(given, bool | float):
        return ". Put it in quotes"
    near = _closest(str(given), _choices(hint))
    return f". Did you mean {near}?" if near else ""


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
    return _TYPE_NAMES.get(origin or hint, f"a {hint.__name__}")
