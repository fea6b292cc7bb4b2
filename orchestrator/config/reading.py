"""From YAML and overrides to plain settings, with their `${}` resolved."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationKeyError, OmegaConfBaseException

from actors.errors import InputError
from actors.settings import Section
from orchestrator.config import scalars, size
from orchestrator.config.environment import mark

Override = str | tuple[str, Any]
"""`dotted.key=value`, or from Python that key and its value."""

_NO_REFERENCE = (GrammarParseError, InterpolationKeyError)
_SHOWN_CHARACTERS = 100


def read(
    schema: type[Section], source: Path | Mapping[str, Any], overrides: Sequence[Override] = ()
) -> tuple[dict[str, Any], dict[str, str]]:
    """(the settings, by key the problem of each override or `${}` that had to be left out)"""
    origin = str(source) if isinstance(source, Path) else "the config"
    problems: dict[str, str] = {}
    with _explained(origin):
        written: Any = source
        if isinstance(source, Path):
            with source.open("rb") as file:  # YAML finds the encoding by itself.
                written = scalars.parse(file.read(size.MAX_CHARACTERS + 1)) or {}
        if not isinstance(written, dict):
            found = "a list" if isinstance(written, list) else "text"
            raise InputError(f"{origin}: needs sections such as `run:` at its top, not {found}")
        size.require_small(written)
        merged = OmegaConf.create(written, flags={"allow_objects": True})
        for override in overrides:
            try:
                _apply(override, schema, merged)
            except InputError as error:
                key = override.partition("=")[0] if isinstance(override, str) else override[0]
                problems[key] = str(error)
        size.require_small(settled := scalars.settle(schema, OmegaConf.to_container(merged)))
        merged = OmegaConf.create(settled)
        for section, name, failure in list(_unresolvable(merged)):
            problems[str(failure.full_key)] = _describe(failure, origin)
            section[name] = MISSING
        resolved = OmegaConf.to_container(merged, resolve=True)
        return mark(resolved, OmegaConf.to_container(merged)), problems


def _apply(override: Override, schema: type[Section], merged: DictConfig) -> None:
    where = override if isinstance(override, str) else override[0]
    with _explained(where[:_SHOWN_CHARACTERS], in_file=False):
        if isinstance(override, str):
            key, *text = re.split(r"(?<!\\)=", override, maxsplit=1)
            if not key or not text:
                raise InputError(f"{where!r} is no override. Write key=value, as in run.steps=10")
            value = scalars.parse_override(key, text[0], schema, OmegaConf.to_container(merged))
        else:
            key, value = override
        size.require_depth(len(size.names(key)))
        size.require_small({key: value})
        OmegaConf.update(merged, key, value)


def _unresolvable(section: Any) -> Iterator[tuple[Any, Any, OmegaConfBaseException]]:
    names: Any = section if isinstance(section, DictConfig) else range(len(section))
    for name in names:
        if OmegaConf.is_missing(section, name):
            continue
        try:
            value = section[name]
        except OmegaConfBaseException as error:
            yield section, name, error
        else:
            if OmegaConf.is_config(value) and not OmegaConf.is_interpolation(section, name):
                yield from _unresolvable(value)


def _describe(error: OmegaConfBaseException, where: str) -> str:
    reason = str(error).partition("\n")[0][: 3 * _SHOWN_CHARACTERS]
    hint = r". For a plain ${, write \${" if isinstance(error, _NO_REFERENCE) else ""
    return f"{error.full_key or where}: {reason}{hint}"


@contextmanager
def _explained(where: str, in_file: bool = True) -> Iterator[None]:
    try:
        yield
    except size.TooLarge as error:
        raise InputError(f"{where}: it {error}") from None
    except RecursionError:
        raise InputError(f"{where}: its aliases or ${{...}} are nested too deeply") from None
    except OmegaConfBaseException as error:
        raise InputError(_describe(error, where)) from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if in_file and error.problem_mark else ""
        fix = (
            "Use plain spaces, not tabs or no-break ones. Quote"
            if in_file
            else "Quote, inside the shell's quotes,"
        )
        problem = f"{error.problem}. {fix} text that holds : {{ [ or #"
        if "alias" in problem or "expansion" in problem:  # The rest tells how to lift the limit.
            problem = str(error.problem).partition(". See ")[0]
        raise InputError(f"{where}{line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{where}: not text ({error.reason}). Save it as UTF-8") from None
    except (yaml.YAMLError, OSError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{where}: cannot be read: {' '.join(str(error).split())}") from None
