"""Running a role's chat template, on messages in the form that it turns out to take."""

import inspect
import json
import os.path
from functools import cached_property
from itertools import product
from typing import Any

from actors.bridge.messages import REASONING_KEYS, SYSTEM_ROLES, tools_in_text
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.errors import InputError
from actors.types.transcript import Message, Tools

STAND_IN = "\ufdd2text\ufdd3"
"""Takes a text's place, to show what a template writes around it."""
QUESTION: Message = {"role": "user", "content": "Question"}
CALL_ID = "a1b2c3d4e"
"""Some templates take only ids of nine letters and digits."""


def stand_in_call(name: str, value: str) -> dict[str, Any]:
    function = {"name": name, "arguments": {"key": value}}
    return {"type": "function", "id": CALL_ID, "function": function}


class Template:
    def __init__(self, vocabulary: Vocabulary, config: TextConfig) -> None:
        self._vocabulary = vocabulary
        self._segmenter = vocabulary.segmenter
        self._config = config
        parameters = inspect.signature(vocabulary.tokenizer.apply_chat_template).parameters
        if taken := sorted(config.template_args.keys() & {*parameters, "messages"} - {"documents"}):
            raise InputError(
                f"{self.setting('template_args')}: Parley sets {taken[0]!r} itself. Remove it"
                + (", and give the data a `tools` column." if taken[0] == "tools" else ".")
            )

    def setting(self, name: str) -> str:
        """The config key of one of this role's settings. Those of `sft` and `rm` have no prefix."""
        role = self._vocabulary.role
        return name if role == "model" else f"{role}.{name}"

    def write(self, messages: list[Message], tools: Tools = (), *, to_answer: bool = False) -> str:
        """Sealed text. With `to_answer` it ends in the generation prompt."""
        if self._config.tool_messages == "text":
            messages, tools = tools_in_text(messages, tools), ()
        try:
            return self._run([self._taken(turn) for turn in messages], tools, to_answer)
        except Exception as error:  # A template is a program, and may raise anything.
            speakers = [message["role"] for message in messages]
            fixes = [f"{self.setting('template')} to one that takes these messages"]
            if set(speakers) & set(SYSTEM_ROLES):
                fixes.insert(0, f"{self.setting('system_messages')} to merge or drop")
            if tools or "tool" in speakers or any("tool_calls" in turn for turn in messages):
                fixes.insert(0, f"{self.setting('tool_messages')} to text")
            raise InputError(
                f"{self._vocabulary.role}: the chat template fails on messages from "
                f"{', '.join(speakers)} ({error}). Set {', or '.join(fixes)}."
            ) from error

    def agreement(self, first: str, second: str) -> int:
        """How many leading characters two sealed texts share, in whole control tokens."""
        shared = os.path.commonprefix([first, second])  # noqa: RUF071 - by character is the point
        return self._segmenter.control_at(first, len(shared))[0]

    def _taken(self, turn: Message) -> dict[str, Any]:
        taken: dict[str, Any] = dict(turn)
        if self._takes_parts:
            taken["content"] = _parts(turn["content"])
        if "reasoning_content" in turn:
            taken |= dict.fromkeys(REASONING_KEYS, turn["reasoning_content"])
        return _calling(taken, *self._call_form) if "tool_calls" in turn else taken

    @cached_property
    def _takes_parts(self) -> bool:
        """Some multimodal templates find text only in a list of typed parts."""
        text = QUESTION["content"]
        shown = [text in self._probe(QUESTION | {"content": c}) for c in (text, _parts(text))]
        return shown == [False, True]

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether a call's arguments have to be JSON text, and its missing content null."""
        call = stand_in_call("probe", "Value")
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        for as_json, as_null in product((False, True), repeat=2):
            text = self._probe(self._taken(QUESTION), _calling(turn, as_json, as_null))
            # A template that wants text and gets an object prints Python's form of it.
            if "Value" in text and repr(call["function"]["arguments"]) not in text:
                return as_json, as_null
        return False, False

    def _probe(self, *messages: Any) -> str:
        try:
            return self._run(list(messages), (), False)
        except Exception:  # Then it does not take this form.
            return ""

    def _run(self, messages: list[Any], tools: Tools, to_answer: bool) -> str:
        markup = self._vocabulary.tokenizer.apply_chat_template(
            self._shield(messages),
            tools=self._shield(tools) or None,
            tokenize=False,
            add_generation_prompt=to_answer,
            **self._shield(self._config.template_args),
        )
        return self._segmenter.seal(markup)

    def _shield(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._segmenter.shield(value)
        if isinstance(value, dict):
            shield_key = self._segmenter.shield_key
            return {shield_key(str(key)): self._shield(item) for key, item in value.items()}
        return [self._shield(item) for item in value] if isinstance(value, list | tuple) else value


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _calling(turn: dict[str, Any], as_json: bool, as_null: bool) -> dict[str, Any]:
    def taken(function: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        return function | {"arguments": arguments} if as_json else function

    calls = [call | {"function": taken(call["function"])} for call in turn["tool_calls"]]
    content = None if as_null and not turn["content"] else turn["content"]
    return turn | {"content": content, "tool_calls": calls}
