"""What a row means: a prompt, a demonstration or a preference pair."""

import difflib
import math
import os.path
import re
import reprlib
from typing import Any, cast

from actors.batches import Demonstration, Pair
from actors.bridge.transcript import Message, Prompt, Row
from orchestrator.data.records import BadRow, fold

RESPONSE_KEYS = ("response", "completion")
CONVERSATION_KEYS = ("messages", "conversations")
_USUAL_PROMPT_KEYS = ("prompt", "question", "instruction", "problem", "query", "input", "text")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Fields:
    """One row's values. A shape takes those that it knows, and the rest are the row's columns."""

    def __init__(
        self, record: dict[str, Any], name: str, prompt_key: str, configurable: bool = True
    ) -> None:
        """`configurable` is whether the `data` settings apply, so that advice may name them."""
        self._configurable = configurable
        self.rest = dict(record)
        self.name = name
        self.prompt_key = prompt_key
        self._record = record

    def find(self, *keys: str) -> str | None:
        """The row's own spelling of the first of `keys` that it has."""
        for key in keys:
            if key in self.rest:
                return key
            for name in self.rest:
                if fold(name) == fold(key):
                    return name
        return None

    def take(self, *keys: str) -> Any:
        name = self.find(*keys)
        if name is None:
            raise BadRow(self.missing(keys[0]))
        if (value := self.rest.pop(name)) is None:
            raise BadRow(f"{name!r} is null")
        return value

    def missing(self, key: str) -> str:
        """Say that a column is missing, and suggest which one was meant."""
        close = difflib.get_close_matches(key, self.rest, n=1)
        if not self._configurable:
            fix = f"Rename the column that holds it to {key!r}"
        elif key == self.prompt_key:
            close += filter(None, [self.find(*_USUAL_PROMPT_KEYS, *CONVERSATION_KEYS)])
            fix = "Set data.prompt_key to " + (f"{close[0]!r}?" if close else "the prompt's column")
        else:
            old = close[0] if close else "COLUMN"
            fix = f"Give the source as {{path: ..., rename: {{{old!r}: {key}}}}}"
        return f"has no {key!r}, only {_show(list(self._record))}. {fix}"

    def row(self, prompt: Prompt) -> Row:
        return Row(prompt, self.rest, self.name)


def as_prompt(fields: Fields) -> Row:
    return fields.row(_answerable(_take_prompt(fields)))


def as_response(fields: Fields) -> tuple[Row, str]:
    """From a prompt and a response, or from a conversation whose last turn is the response."""
    if fields.find(*RESPONSE_KEYS):
        prompt, response = _exchange(_take_prompt(fields), fields.take(*RESPONSE_KEYS), "response")
    elif key := fields.find(*CONVERSATION_KEYS):
        prompt, response = _exchange(None, fields.take(key), key)
        fields.rest.pop(fields.find(fields.prompt_key) or "", None)  # a copy of the first turn
    elif isinstance(turns := _take_prompt(fields), list) and turns[-1]["role"] == "assistant":
        prompt, response = _exchange(None, turns, fields.prompt_key)
    else:
        raise BadRow(fields.missing("response"))
    return fields.row(prompt), response


def as_demonstration(fields: Fields) -> Demonstration:
    row, response = as_response(fields)
    if not response.strip():
        raise BadRow("the response is empty")
    return Demonstration(row, response)


def as_pair(fields: Fields) -> Pair:
    chosen, rejected = fields.take("chosen"), fields.take("rejected")
    prompt = _take_prompt(fields) if fields.find(fields.prompt_key) else None
    if prompt is None and not (isinstance(chosen, list) and isinstance(rejected, list)):
        prompt = _common_start(str(chosen), str(rejected))
        if not prompt.strip() or not isinstance(chosen, str) or not isinstance(rejected, str):
            raise BadRow(f"its sides share no start, and it {fields.missing(fields.prompt_key)}")
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]

    before_chosen, chosen = _exchange(prompt, chosen, "chosen")
    before_rejected, rejected = _exchange(prompt, rejected, "rejected")
    if before_chosen != before_rejected:
        raise BadRow("'chosen' and 'rejected' differ before their last turn, or only one is text")
    margin = _take_margin(fields)
    return Pair(fields.row(before_chosen), chosen, rejected, margin)


def _take_prompt(fields: Fields) -> Prompt:
    value = fields.take(fields.prompt_key)
    if not isinstance(value, str):
        return _messages(value, fields.prompt_key)
    if not value.strip():
        raise BadRow(f"{fields.prompt_key!r} is empty")
    return value


def _take_margin(fields: Fields) -> float | None:
    value = fields.rest.pop(fields.find("margin") or "margin", None)
    if value is None or str(value).strip() in ("", "nan"):  # pandas writes a gap as NaN
        return None
    try:
        if math.isfinite(margin := float(str(value))):
            return margin
    except ValueError:
        pass
    raise BadRow(f"'margin' is {_show(value)}. Write a number such as 0.5")


def _answerable(prompt: Prompt) -> Prompt:
    if not prompt:
        raise BadRow("has no turn before the assistant's")
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        raise BadRow("the prompt ends with an assistant turn, so there is nothing to answer")
    return prompt


def _exchange(prompt: Prompt | None, reply: Any, key: str) -> tuple[Prompt, str]:
    """The whole prompt, and the text of the last turn of `reply`."""
    if prompt is not None and type(reply) in (str, int):
        return _answerable(prompt), str(reply)
    *turns, last = _messages(reply, key)
    if last["role"] != "assistant":
        raise BadRow(f"{key!r} ends with a turn by {_show(last['role'])}, not by the assistant")

    opening = [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt or []
    goes_on = opening and opening[-1]["role"] == "assistant" and opening[-1] not in turns
    if turns and turns[0]["role"] != "assistant" and not goes_on:
        # The reply is a whole conversation, so it repeats all of the prompt but a system message.
        has_system = turns[0]["role"] == "system"
        opening = [turn for turn in opening if turn["role"] == "system" and not has_system]
    return _answerable(opening + turns), last["content"]


def _common_start(chosen: str, rejected: str) -> str:
    """Up to the last space that both share, which stays with the responses as tokenizers expect."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - by character is the point
    whole_words = re.match(r"(?s).*\S(?=\s)", shared)
    return whole_words[0] if whole_words else shared


def _messages(value: Any, key: str) -> list[Message]:
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list) or not turns:
        raise BadRow(f"{key!r} is {_show(value)}. It needs text or a list of {{role, content}}")
    return [_message(turn, f"turn {number} of {key!r}") for number, turn in enumerate(turns, 1)]


def _message(turn: Any, where: str) -> Message:
    """From OpenAI's `{role, content}` or ShareGPT's `{from, value}`. Other keys are kept."""
    given = turn.items() if isinstance(turn, dict) else ()
    rest = {fold(key): value for key, value in given if value is not None}
    role = rest.pop("role", None) or rest.pop("from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRow(f"{where} is {_show(turn)}. It needs a role and a content, both text")
    role = role.strip().lower()
    return cast(Message, {"role": _SHAREGPT_ROLES.get(role, role), "content": content, **rest})


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _show(value: Any) -> str:
    """Short, and with no raw control characters."""
    return reprlib.repr(value)[:200]
