"""What a run adds to a row's prompt: `data.prompt_template`, a system message, and tools."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jinja2

from actors.bridge.markup import Markup
from actors.bridge.messages import SYSTEM_ROLES, BadMessage, read_tools, show
from actors.types.transcript import Message, Prompt, Row, Tools
from orchestrator.config.data import DataConfig, PromptConfig
from orchestrator.config.prompt_template import compile_template
from orchestrator.data.fields import Fields
from orchestrator.data.limits import require_short
from orchestrator.data.records import BadRow, fold


class PromptTemplate:
    """Compiled once. A row enters only as values, so it cannot alter the template."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._template, self.columns = compile_template(text)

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
    drops_overlong: bool = False
    """Then no tokenizer has to read a huge prompt, and so there is no limit."""

    @classmethod
    def of(cls, config: PromptConfig, markup: Markup | None = None) -> Self:
        text = config.prompt_template
        drops = isinstance(config, DataConfig) and config.overlong == "drop"
        return cls(config.system, None if text is None else PromptTemplate(text), markup, drops)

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
        if not self.drops_overlong:
            require_short("the prompt", prompt)
        tools = () if "tools" in self.columns else _tools(fields.get("tools"))
        text = given if isinstance(given, str) and given != prompt and not self.system else None
        return Row(prompt, fields.rest, fields.name, tools, text)


def _tools(value: Any) -> Tools:
    """A column of that name that holds no schemas is just a column, and `check` warns of it."""
    try:
        return read_tools(value or [], "'tools'")
    except BadMessage:
        return ()
