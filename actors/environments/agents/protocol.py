"""The requests and replies of OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from actors.bridge.messages import BadMessage, read_message, read_tools
from actors.environments.episode import Turn
from actors.types.transcript import Message, Tools

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_FREE = {"tool_choice": "auto", "response_format": {"type": "text"}, "parallel_tool_calls": True}
"""Settings that would constrain what is sampled, with the value that does not."""


class Refusal(Exception):
    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "error": {
                "message": message,
                "type": "invalid_request_error",
                "param": None,
                "code": code,
            }
        }


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: Tools
    limit: int | None
    stop: list[str]
    overridden: list[str]
    """The settings that are not followed."""
    model: str
    stream: bool
    streams_usage: bool

    @classmethod
    def read(cls, data: bytes) -> Self:
        body = _parse(data)
        if not isinstance(given := body.get("messages"), list) or not given:
            raise Refusal("messages: needs a list of at least one message")
        try:
            messages = [_message(each, f"messages[{i}]") for i, each in enumerate(given)]
            tools = read_tools(body.get("tools", []), "tools")
        except BadMessage as error:
            raise Refusal(str(error)) from None
        limit = body.get("max_completion_tokens", body.get("max_tokens"))
        if limit is not None and (type(limit) is not int or limit < 1):
            raise Refusal(f"max_tokens: needs a whole number above 0, not {limit!r:.80}")
        if body.get("n", 1) != 1:
            raise Refusal("n: a request is one turn. For several, make several requests at once")
        stop = stop if isinstance(stop := body.get("stop", []), list) else [stop]
        if not all(isinstance(each, str) and each for each in stop):
            raise Refusal("stop: needs text, or a list of texts")
        overridden = [key for key in _SAMPLING if key in body]
        overridden += [key for key, free in _FREE.items() if body.get(key, free) != free]
        options = body.get("stream_options")
        usage = isinstance(options, dict) and bool(options.get("include_usage"))
        model, stream = str(body.get("model", "policy")), bool(body.get("stream"))
        return cls(messages, tools, limit, stop, overridden, model, stream, usage)


def _parse(data: bytes) -> dict[str, Any]:
    try:
        # Half of a surrogate pair is valid JSON, and no tokenizer takes it.
        body = json.loads(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal("the body needs to be a JSON object")
    return {key: value for key, value in body.items() if value is not None}


def _message(given: Any, where: str) -> Message:
    if isinstance(given, dict) and given.get("role") == "assistant" and not given.get("content"):
        given = given | {"content": ""}  # An empty reply may come back as null.
    return read_message(given, where)


def completion(request: ChatRequest, turn: Turn) -> dict[str, Any]:
    answer, text = turn.answer, turn.answer.message["content"]
    message: dict[str, Any] = {"role": "assistant", "content": text}
    finish = "length" if answer.finish == "length" else "stop"
    if thought := answer.message.get("reasoning_content"):
        message["reasoning_content"] = thought
    if stops := [text.index(each) for each in request.stop if each in text]:
        message["content"], finish = text[: min(stops)], "stop"
    elif calls := answer.message.get("tool_calls"):
        written = [_tool_call(call, turn.number, index) for index, call in enumerate(calls)]
        message |= {"content": text or None, "tool_calls": written}
        finish = "tool_calls"
    return {
        "id": f"chatcmpl-{turn.number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.actions,
            "total_tokens": answer.prompt_tokens + answer.actions,
        },
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """A completion as server-sent events. The turn has ended, so its text comes in one piece."""
    (choice,) = whole["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": part, "finish_reason": finish}], "usage": None}
        for part, finish in ((delta, None), ({}, choice["finish_reason"]))
    ]
    for chunk in [*chunks, {"choices": []}] if request.streams_usage else chunks:
        yield f"data: {json.dumps(whole | {'object': 'chat.completion.chunk'} | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _tool_call(call: dict[str, Any], turn: int, index: int) -> dict[str, Any]:
    function = call.get("function", {})
    arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    return {
        "id": call.get("id") or f"call{turn:03d}{index:02d}",  # Some templates need nine letters.
        "type": "function",
        "function": {"name": function.get("name", ""), "arguments": arguments},
    }
