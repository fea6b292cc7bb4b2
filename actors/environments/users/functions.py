"""A user's functions as tools."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import ConfigDict, ValidationError, validate_call

from actors.environments.config import EnvironmentConfig
from actors.environments.users.code import Code, seed_globals
from actors.rewards.rules import source
from actors.rewards.rules.signatures import ResultError
from actors.types.transcript import Tools


class Result(NamedTuple):
    """What the policy reads after a tool call."""

    text: str
    failed: bool = False

    @classmethod
    def error(cls, why: str) -> "Result":
        return cls(f"Error: {why}", failed=True)


class Functions(Code):
    def __init__(self, config: EnvironmentConfig) -> None:
        super().__init__(config)
        self._given = list(_load(config.functions or []))
        checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))
        self._checked = {function.__name__: checked(function) for function in self._given}

    def schemas(self) -> Tools:
        return schemas_of(self._given)

    def tool(self, name: str, arguments: Mapping[str, Any], seed: int) -> Result:
        seed_globals(seed)
        return use(self, self._checked[name], arguments)


def _load(references: Iterable[str]) -> Iterable[Callable[..., Any]]:
    """A file is run once, so that its functions share their globals."""
    modules: dict[str, dict[str, Any]] = {}
    for reference in references:
        place, _, name = reference.rpartition(":")
        if place not in modules:
            namespace: Any = source.load(f"{place}:__dict__")
            modules[place] = namespace
        yield modules[place].get(name) or source.load(reference)


def schemas_of(functions: Iterable[Callable[..., Any]]) -> Tools:
    from transformers.utils import get_json_schema  # It takes a second, so one process does it.

    schemas, faults = [], []
    for function in functions:
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:
            why = re.sub(r"^Cannot generate .*? because ", "", " ".join(map(str, error.args)))
            faults.append(f"{function.__name__} cannot be a tool: {why.rstrip('.! ')}.")
    if faults:
        raise ResultError(
            f"{' '.join(faults)} A tool needs type hints, and a docstring that describes each "
            "argument under `Args:`"
        )
    return schemas


def use(code: Code, tool: Callable[..., Any], arguments: Mapping[str, Any]) -> Result:
    try:
        found = code.settle(tool(**arguments))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return Result.error("; ".join(faults))
    except (Exception, SystemExit) as error:
        return Result.error(f"{type(error).__name__}: {error}")
    if isinstance(found, dict | list):
        return Result(json.dumps(found, ensure_ascii=False, skipkeys=True, default=str))
    return Result(str(found))
