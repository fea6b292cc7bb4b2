"""What a run adds to a row's prompt: `data.prompt_template`, a system message, and tools."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from actors.bridge.markup import Markup
from actors.bridge.messages import SYSTEM_ROLES, BadMessage, read_tools, show
from actors.bridge.transcript import Message, Prompt, Row, Tools
from actors.errors import InputError
from orchestrator.data.fields import Fields
from orchestrator.data.records import BadRow, fold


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


class PromptTemplate:
    """Compiled once. A row enters only as values, so it cannot alter the template."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self.columns = sorted(jinja2.meta.find_undeclared_variables(_JINJA.parse(text)))
            self._template = _JINJA.from_string(text)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"data.prompt_template: line {error.lineno}: {error}") from None
        if not self.columns:
            raise InputError(
                "data.prompt_template: it names no column, so all prompts would be the same. "
                'Write one in double braces, as in "Q: {{ question }}"'
            )

    def render(self, record: Mapping[str, Any]) -> str:
        folded = {fold(name): value for name, value in record.items()}
        values = {name: folded[fold(name)] for name in self.columns if fold(name) in folded}
        values |= record
        try:
            text = self._template.render(values)
        except jinja2.UndefinedError as error:
            raise BadRow(
                f"data.prompt_template: {error}. The row has {show(list(record))}"
            ) from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"data.prompt_template fails: {str(error)!r:.200}") from None
        if not text.strip():
            raise BadRow("data.prompt_template gives no text")
        if not any(str(values.get(name, "")).strip() for name in self.columns):
            raise BadRow(
                f"data.prompt_template reads {show(self.columns)}, which the row has empty"
            )
        return text


@dataclass(frozen=True)
class Prompting:
    system: str | None = None
    template: PromptTemplate | None = None
    markup: Markup | None = None
    """Of the model that is trained, to recognise a prompt that is already written in it."""

    @property
    def columns(self) -> list[str]:
        """Those that the template reads."""
        return self.template.columns if self.template else []

    @property
    def wording(self) -> str:
        """The settings that change the prompts, as text. Empty if there are none."""
        template = self.template and self.template.text
        return ascii((self.system, template)) if self.system or template else ""

    def row(self, fields: Fields, prompt: Prompt, given: Prompt | None = None) -> Row:
        """Rewarders keep the columns that it reads, and `given` text unless `system` is set."""
        own = None if "system" in self.columns else fields.get("system")
        own = own if isinstance(own, str) and own.strip() else None
        if system := own or self.system:
            if isinstance(prompt, str):
                prompt = [Message(role="user", content=prompt)]
            first, *rest = prompt
            if first["role"] not in SYSTEM_ROLES:
                prompt = [Message(role="system", content=system), *prompt]
            elif own and own.strip() not in first["content"]:
                prompt = [{**first, "content": f"{own}\n\n{first['content']}"}, *rest]
        tools = () if "tools" in self.columns else _tools(fields.get("tools"))
        text = given if isinstance(given, str) and given != prompt and not self.system else None
        return Row(prompt, fields.rest, fields.name, tools, text)


def _tools(value: Any) -> Tools:
    """A column of that name that holds no schemas is just a column, and `check` warns of it."""
    try:
        return read_tools(value or [], "'tools'")
    except BadMessage:
        return ()
