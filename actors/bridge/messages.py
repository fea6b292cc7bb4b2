"""Messages and tools as people write them, read into the one form that every role takes."""

import json
import reprlib
from itertools import groupby
from typing import Any, cast

from actors.types.transcript import Message, Prompt, Reply, Tools, Transcript

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SYSTEM_ROLES = ("system", "developer")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


class BadMessage(ValueError):
    """What is wrong with a message or a tool."""


def read_message(turn: Any, where: str) -> Message:
    """From OpenAI's `{role, content}` or ShareGPT's `{from, value}`. Other keys are kept."""
    given = turn.items() if isinstance(turn, dict) else ()
    rest = {key.strip().lower(): value for key, value in given if value is not None}
    role = rest.pop("role", None) or rest.pop("from", None)
    role = role.strip().lower() if isinstance(role, str) else None
    content = rest.pop("content" if "content" in rest else "value", None)
    if "function_call" in rest:  # OpenAI's older form.
        rest.setdefault("tool_calls", rest.pop("function_call"))
    if role == "function_call":
        role, content, rest["tool_calls"] = "assistant", None, content
    role = _SHAREGPT_ROLES.get(role or "", role)
    if role == "assistant":
        rest = _assistants_keys(rest, where)
        content = "" if content is None and _has_parts(rest) else content
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    elif role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        raise BadMessage(f"{where} has a part that is not text. Images and audio are not supported")
    if role is None or not isinstance(content, str):
        raise BadMessage(f"{where} is {show(turn)}. It needs a role and a content, both text")
    return cast(Message, {"role": role, "content": content, **rest})


def read_tools(value: Any, where: str) -> Tools:
    """From a list of schemas or its JSON, with or without OpenAI's `function` around each."""
    return [without_gaps(_function(each, where)) for each in _listed(value, where)]


def as_reply(message: Message) -> Reply:
    return message if _has_parts(message) else message["content"]


def as_message(reply: Reply) -> Message:
    return {"role": "assistant", "content": reply} if isinstance(reply, str) else reply


def is_prefilled(prompt: Prompt) -> bool:
    return isinstance(prompt, list) and bool(prompt) and prompt[-1]["role"] == "assistant"


def whole_turn(prompt: Prompt, reply: Message) -> tuple[Prompt, Message]:
    """What comes before the assistant's turn, and that turn with the prefill that it continues."""
    if isinstance(prompt, str) or not is_prefilled(prompt):
        return prompt, reply
    start = prompt[-1]
    turn = start | reply
    turn["content"] = start["content"] + reply["content"]
    if thought := start.get("reasoning_content"):
        turn["reasoning_content"] = thought + reply.get("reasoning_content", "")
        if not start["content"] and "reasoning_content" not in reply:
            # The reasoning was left open, and the reply closes it with a tag in its text.
            turn["content"] = f"<think>\n{turn.pop('reasoning_content')}{reply['content']}"
    return prompt[:-1], turn


def history(transcript: Transcript) -> Prompt:
    """The conversation that an episode's last turn answers. For a single response, its prompt."""
    *earlier, last = transcript.lineage
    if not earlier:
        return last.prompt
    messages: list[Message] = []
    for turn in earlier:
        before, whole = whole_turn(turn.observed, turn.message)
        messages += [*cast(list[Message], before), whole]
    # An earlier answer must not pass for a prefill of the last one.
    return messages + (last.observed or [{"role": "user", "content": ""}])


def with_reasoning_as_text(turn: Message) -> Message:
    """In the tags that most reasoning models write into their text."""
    written = turn.copy()
    if thought := written.pop("reasoning_content", ""):
        written["content"] = f"<think>\n{thought}\n</think>\n\n{turn['content']}"
    return written


def with_calls_as_text(turn: Message) -> Message:
    written = turn.copy()
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in written.pop("tool_calls", [])
    ]
    written["content"] = "\n".join(filter(None, [turn["content"], *calls]))
    return written


def as_text(turn: Message) -> str:
    """All that a turn says, in no model's markup."""
    return with_reasoning_as_text(with_calls_as_text(turn))["content"]


def tools_as_text(tools: Tools) -> str:
    schemas = (json.dumps(tool, ensure_ascii=False) for tool in tools)
    return "\n".join(["<tools>", *schemas, "</tools>"]) if tools else ""


def tools_in_text(messages: list[Message], tools: Tools) -> list[Message]:
    """For a template that knows only the user's and the assistant's text, in alternation."""
    turns: list[Message] = []
    for previous, turn in zip([None, *messages], messages, strict=False):
        if turn["role"] != "tool":
            turn = with_calls_as_text(turn)
        else:
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = Message(role="user", content=result)
        if previous and previous["role"] == "tool" and turn["role"] == "user":
            turn = turn | {"content": f"{turns.pop()['content']}\n{turn['content']}"}
        turns.append(turn)
    if tools:
        turns[0] = turns[0] | {"content": f"{tools_as_text(tools)}\n\n{turns[0]['content']}"}
    return turns


def as_dialogue(messages: list[Message], tools: Tools) -> list[Message]:
    """In the form that every template takes: text alone, and no speaker twice in a row."""
    runs = groupby(tools_in_text(messages, tools), lambda turn: turn["role"])
    return [Message(role=role, content="\n\n".join(map(as_text, run))) for role, run in runs]


def show(value: Any) -> str:
    """Short, and with no raw control characters."""
    return reprlib.repr(value)[:200]


def _has_parts(turn: Any) -> bool:
    return "reasoning_content" in turn or "tool_calls" in turn


def _assistants_keys(given: dict[str, Any], where: str) -> dict[str, Any]:
    keys = {k: value for k, value in given.items() if k not in (*REASONING_KEYS, "tool_calls")}
    if thought := next(filter(None, map(given.get, REASONING_KEYS)), None):
        if not isinstance(thought, str):
            raise BadMessage(f"the reasoning of {where} is {show(thought)}. It needs to be text")
        keys["reasoning_content"] = thought
    where = f"the tool calls of {where}"
    if calls := _listed(given.get("tool_calls") or [], where):
        keys["tool_calls"] = [_call(each, where) for each in calls]
    return keys


def _call(value: Any, where: str) -> dict[str, Any]:
    call = _function(value, where)
    arguments = _parsed(call["function"].get("arguments") or {}, where)
    if not isinstance(arguments, dict):
        raise BadMessage(f"{where}: the arguments are {show(arguments)}. They need to be an object")
    return call | {"function": {"name": call["function"]["name"], "arguments": arguments}}


def _function(value: Any, where: str) -> dict[str, Any]:
    """A tool or a call, as `{type, function: {name, ...}}`."""
    value = _parsed(value, where)
    outer = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    if "function" not in outer:
        inner = {key: outer.pop(key) for key in list(outer) if key not in ("id", "type")}
        outer["function"] = inner
    if not isinstance(outer["function"], dict) or not isinstance(
        outer["function"].get("name"), str
    ):
        raise BadMessage(f"{where}: {show(value)} has no function's name")
    return {"type": "function"} | outer


def without_gaps(schema: Any) -> Any:
    """Arrow gives each object the keys of all rows, as nulls. A schema's default may be null."""
    if isinstance(schema, dict):
        kept = ((key, item) for key, item in schema.items() if item is not None or key == "default")
        return {key: without_gaps(item) for key, item in kept}
    return [without_gaps(item) for item in schema] if isinstance(schema, list) else schema


def _listed(value: Any, where: str) -> list[Any]:
    value = _parsed(value, where)
    return value if isinstance(value, list) else [value]


def _parsed(value: Any, where: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadMessage(f"{where}: {show(value)} is not JSON ({error})") from None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
