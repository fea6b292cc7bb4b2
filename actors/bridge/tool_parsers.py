"""The parsers of tool calls that transformers and vLLM offer, behind one signature."""

import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from actors.types.transcript import Tools

Parser = Callable[[str, str, Tools], Mapping[str, Any]]
"""From the end of a prompt, a response and the tools, to an assistant's message. It may raise."""

_TAGGED_JSON = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "transform": {"function": "{content}"},
}
"""What most templates write, and `tool_messages: text`."""
_ADDRESSED_JSON = {
    "open_pattern": r"to=functions\.(?P<name>[^\s<]+).*?<\|message\|>",
    "close": "<|call|>",
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
"""The harmony format. vLLM's parser for it downloads a vocabulary of its own."""


def transformers_parsers(tokenizer: Any) -> Iterator[tuple[str, Parser]]:
    """By response template: the tokenizer's own, two plain ones, and those of its server."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    if own := getattr(tokenizer, "response_template", None):

        def parse(prompt: str, response: str, tools: Tools) -> Mapping[str, Any]:
            # Without the anchor, transformers would take the prompt for a part of the response.
            anchored = load_response_template(own).start_anchor_re.search(prompt)
            return _by_template(tokenizer, own, prompt if anchored else "", response, tools)

        yield "the tokenizer's response template", parse

    def unanchored(template: dict[str, Any]) -> Parser:
        return lambda _, response, tools: _by_template(tokenizer, template, "", response, tools)

    remarks = {"repeats": True, "join": "", "content_args": {"strip": False}}
    for name, calls, fields in (
        ("JSON in <tool_call> tags", _TAGGED_JSON, {"content": remarks}),
        ("JSON addressed to a function", _ADDRESSED_JSON, {}),
    ):
        fields = {"tool_calls": {**calls, "content": "json", "repeats": True}, **fields}
        yield name, unanchored({"start_anchor_pattern": r"\Z", "fields": fields})

    try:
        from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    except ImportError:  # It is private, and vLLM reads the same forms.
        return
    for families, template in _RESPONSE_TEMPLATE_FALLBACKS.items():
        yield f"transformers' response template for {families[0]}", unanchored(template)


def vllm_parsers(tokenizer: Any) -> dict[str, Parser]:
    """By vLLM's name for each. Empty without vLLM."""
    if importlib.util.find_spec("vllm") is None:
        return {}
    from vllm.tokenizers.hf import get_cached_tokenizer
    from vllm.tool_parsers import ToolParserManager

    cached = get_cached_tokenizer(tokenizer)  # Each new parser asks for the whole vocabulary.
    return {name: partial(_by_vllm, cached, name) for name in ToolParserManager.list_registered()}


def _by_template(
    tokenizer: Any, template: dict[str, Any], prompt: str, response: str, tools: Tools
) -> Mapping[str, Any]:
    message: Mapping[str, Any] = tokenizer.parse_response(
        response, template, prefix=prompt, tools=list(tools)
    )
    return message


def _by_vllm(
    tokenizer: Any, name: str, prompt: str, response: str, tools: Tools
) -> Mapping[str, Any]:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    request = ChatCompletionRequest(messages=[], tools=list(tools) or None)
    with _quiet():
        parser = ToolParserManager.get_tool_parser(name)(tokenizer, request.tools)
        found = parser.extract_tool_calls(response, request)
    calls = [each.function for each in found.tool_calls]
    return {
        "content": found.content,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in calls],
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """vLLM logs a traceback for each bad call, and a policy that explores writes thousands."""
    logger = logging.getLogger("vllm")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
