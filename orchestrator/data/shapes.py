"""What a row means: a prompt, a demonstration or a preference pair."""

import math
import os.path
import re
from dataclasses import replace
from typing import Any

from actors.bridge.markup import ASSISTANT
from actors.bridge.messages import as_reply, is_prefilled, read_message, show
from actors.types.batches import Demonstration, Pair
from actors.types.transcript import Message, Prompt, Reply, Row
from orchestrator.data.fields import CONVERSATION_KEYS, Fields
from orchestrator.data.limits import require_short
from orchestrator.data.prompting import Prompting
from orchestrator.data.records import BadRow

RESPONSE_KEYS = ("response", "completion")


def as_prompt(fields: Fields, prompting: Prompting) -> Row:
    given = _take_prompt(fields, prompting)
    return prompting.row(fields, _answerable(_read_back(given, prompting)), given)


def as_scored(fields: Fields, prompting: Prompting) -> tuple[Row, Reply]:
    """From a row like those of the run's data, or from a finished one as in `samples.jsonl`."""
    if fields.find("prompt", *CONVERSATION_KEYS) and not all(map(fields.find, prompting.columns)):
        prompting = replace(prompting, template=None)
    fields.prompt_key = fields.find(fields.prompt_key, "prompt") or "prompt"
    row, response = as_response(fields, prompting)
    if isinstance(response, str) and (thought := fields.get("reasoning_content")):
        response = Message(role="assistant", content=response, reasoning_content=str(thought))
    return row, response


def as_response(fields: Fields, prompting: Prompting) -> tuple[Row, Reply]:
    """From a prompt and a response, or from a conversation whose last turn is the response."""
    key = fields.find(*RESPONSE_KEYS) or fields.find(*CONVERSATION_KEYS)
    if key is None and fields.find("instruction", "input"):
        key = fields.find("output")
    if key and key == fields.find(*CONVERSATION_KEYS):
        prompt, response = _exchange(None, fields.take(key), key, prompting)
        fields.rest.pop(fields.find(fields.prompt_key) or "", None)  # a copy of the first turn
    elif key:
        given, reply = _take_prompt(fields, prompting), fields.take(key)
        prompt, response = _exchange(given, reply, "response", prompting)
        if type(reply) in (str, int):
            return prompting.row(fields, prompt, given), response
    elif is_prefilled(turns := _take_prompt(fields, prompting)):
        prompt, response = _exchange(None, turns, fields.prompt_key, prompting)
    else:
        raise BadRow(fields.missing("response"))
    return prompting.row(fields, prompt), response


def as_demonstration(fields: Fields, prompting: Prompting) -> Demonstration:
    row, response = as_response(fields, prompting)
    if isinstance(response, str) and not response.strip():
        raise BadRow("the response is empty")
    return Demonstration(row, response)


def as_pair(fields: Fields, prompting: Prompting) -> Pair:
    chosen, rejected = fields.take("chosen"), fields.take("rejected")
    given = prompting.template or fields.find(fields.prompt_key)
    prompt = _take_prompt(fields, prompting) if given else None
    if prompt is None and not (isinstance(chosen, list) and isinstance(rejected, list)):
        prompt = _common_start(str(chosen), str(rejected), prompting)
        if not prompt.strip() or not isinstance(chosen, str) or not isinstance(rejected, str):
            raise BadRow(f"its sides share no start, and it {fields.missing(fields.prompt_key)}")
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]

    before_chosen, chosen = _exchange(prompt, chosen, "chosen", prompting)
    before_rejected, rejected = _exchange(prompt, rejected, "rejected", prompting)
    if before_chosen != before_rejected:
        raise BadRow("'chosen' and 'rejected' differ before their last turn, or only one is text")
    margin = _take_margin(fields)
    return Pair(prompting.row(fields, before_chosen), chosen, rejected, margin)


def _take_prompt(fields: Fields, prompting: Prompting) -> Prompt:
    if prompting.template:
        return prompting.template.render(fields.record)
    key = fields.prompt_key
    value = fields.take(key)
    if not isinstance(value, str):
        return _messages(value, key)
    if not value.strip():
        raise BadRow(f"{key!r} is empty")
    return value


def _read_back(prompt: Prompt, prompting: Prompting) -> Prompt:
    """Text that already is a conversation would otherwise become one message from the user."""
    if not (prompting.markup and isinstance(prompt, str) and prompting.markup.holds(prompt)):
        return prompt
    if prompting.template:  # Were it read back, a column could close its turn and forge another.
        raise BadRow(
            "data.prompt_template gives chat markup, which the chat template would wrap again. "
            "Have it give only the user's text, and put the system message in data.system"
        )
    return prompting.markup.read(prompt)


def _take_margin(fields: Fields) -> float | None:
    value = fields.rest.pop(fields.find("margin") or "margin", None)
    if value is None or str(value).strip() in ("", "nan"):  # pandas writes a gap as NaN
        return None
    try:
        if math.isfinite(margin := float(str(value))):
            return margin
    except ValueError:
        pass
    raise BadRow(f"'margin' is {show(value)}. Write a number such as 0.5")


def _answerable(prompt: Prompt) -> Prompt:
    if not prompt or (is_prefilled(prompt) and len(prompt) == 1):
        raise BadRow("has no turn before the assistant's")
    if isinstance(prompt, list) and "tool_calls" in prompt[-1]:
        raise BadRow("the prompt ends with a tool call. Add the tool's result, or remove the call")
    return prompt


def _exchange(
    given: Prompt | None, reply: Any, key: str, prompting: Prompting
) -> tuple[Prompt, Reply]:
    """The whole prompt, and the last turn of `reply`."""
    prompt = given and _read_back(given, prompting)
    if prompt and type(reply) in (str, int):
        if prompting.markup and prompt is not given:
            reply = prompting.markup.answer(str(reply), continues=is_prefilled(prompt))
        require_short(repr(key), str(reply))
        return _answerable(prompt), str(reply)
    *turns, last = _messages(reply, key)
    require_short(repr(key), last)
    if last["role"] != "assistant":
        raise BadRow(f"{key!r} ends with a turn by {show(last['role'])}, not by the assistant")

    opening = [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt or []
    goes_on = is_prefilled(opening) and opening[-1] not in turns
    if turns and turns[0]["role"] != "assistant" and not goes_on:
        if prompting.template:
            raise BadRow(f"{key!r} has its own prompt, so data.prompt_template would be ignored")
        # The reply is a whole conversation, so it repeats all of the prompt but a system message.
        has_system = turns[0]["role"] == "system"
        opening = [turn for turn in opening if turn["role"] == "system" and not has_system]
    if turns and is_prefilled(turns):
        raise BadRow(f"{key!r} ends with two turns by the assistant. Join them into one")
    return _answerable(opening + turns), as_reply(last)


def _common_start(chosen: str, rejected: str, prompting: Prompting) -> str:
    """Up to the last answer of a transcript. In other text, up to the last space that both share.

    That space stays with the responses, as tokenizers expect.
    """
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - by character is the point
    for header in filter(None, (prompting.markup.header if prompting.markup else "", ASSISTANT)):
        if header in shared:
            return shared[: shared.rindex(header) + len(header)]
    whole_words = re.match(r"(?s).*\S(?=\s)", shared)
    return whole_words[0] if whole_words else shared


def _messages(value: Any, key: str) -> list[Message]:
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list) or not turns:
        raise BadRow(f"{key!r} is {show(value)}. It needs text or a list of {{role, content}}")
    return [read_message(turn, f"turn {n} of {key!r}") for n, turn in enumerate(turns, 1)]
