"""What `data.prompt_template` may say."""

import inspect
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from actors.errors import InputError


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError("it prints a column that is null")
    if isinstance(value, list) and any(isinstance(each, dict) and "role" in each for each in value):
        raise ValueError("it prints a list of messages, where it needs one message's content")
    if inspect.isroutine(value):
        raise ValueError("it prints a method. For a key such as items, write meta['items']")
    return value


_JINJA = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, finalize=_printable, keep_trailing_newline=True
)


def compile_template(text: str) -> tuple[jinja2.Template, list[str]]:
    """The template, and the columns that it reads."""
    try:
        columns = sorted(jinja2.meta.find_undeclared_variables(_JINJA.parse(text)))
        template = _JINJA.from_string(text)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"data.prompt_template: line {error.lineno}: {error}") from None
    if not columns:
        raise InputError(
            "data.prompt_template: it names no column, so all prompts would be the same. "
            'Write one in double braces, as in "Q: {{ question }}"'
        )
    return template, columns
