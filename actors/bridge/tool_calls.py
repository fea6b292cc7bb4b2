"""From a sampled turn to an assistant's message, with its reasoning and its tool calls apart.

The parser is whichever reads back calls that the policy's own chat template has written.
"""

import hashlib
import json
import os.path
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from actors.bridge.chat import Chat
from actors.bridge.messages import BadMessage, read_message
from actors.bridge.template import CALL_ID, QUESTION
from actors.bridge.tool_parsers import Parser, transformers_parsers, vllm_parsers
from actors.bridge.vocabulary import Vocabulary
from actors.config import PolicyConfig
from actors.errors import InputError
from actors.types.transcript import Ints, Message, Tools

_PROMPT_END = 64
"""Tokens, among which a template may have begun the turn on the model's behalf."""
_THINKING = (r"<think>|\[THINK\]", r"</think>|\[/THINK\]")
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_FORMLESS = "it is not in the form of a call"

_NAME = "look_up"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How long"},
    },
    "required": ["city", "days"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _NAME, "description": "Looks it up", "parameters": _PARAMETERS},
    }
]
_CALLS = [
    {"name": _NAME, "arguments": {"city": "Oslo", "days": 3}},
    {"name": _NAME, "arguments": {"city": "New York, NY", "days": 14}},
]


class ParsedTurn(NamedTuple):
    message: Message
    malformed: str | None = None
    """For the model: why a call that it began could not be parsed. The turn then makes none."""


class _Written(NamedTuple):
    """A known turn, in sealed text, as the template has a model write it."""

    prompt: str
    response: str
    calls: list[dict[str, Any]]


class ToolCalls:
    def __init__(self, vocabulary: Vocabulary, config: PolicyConfig) -> None:
        self._vocabulary, self._segmenter = vocabulary, vocabulary.segmenter
        self._chat = Chat(vocabulary, config)
        self._lead = self._chat.lead([QUESTION])
        one = self._write(_CALLS[:1])
        known = [one] if _NAME in one.response else []
        with suppress(InputError):  # Some templates take only one call.
            known += [self._write(_CALLS)] if known else []
        self._opener = self._find_opener(one) if known else None
        self.parser_name, self._parser = self._choose(config.tool_parser, known)

    def parse(
        self, prompt_ids: Sequence[int] | Ints, action_ids: Sequence[int] | Ints, tools: Tools
    ) -> ParsedTurn:
        """`prompt_ids` are all that the policy had read. No turn, however garbled, raises."""
        shown, sampled = np.asarray(prompt_ids, np.int32), np.asarray(action_ids, np.int32)
        prompt, response = (
            self._segmenter.transcribe(ids.tolist()).decode(errors="replace")
            for ids in (shown[-_PROMPT_END:], sampled)
        )
        turn = self._read(self._parser, prompt, response.removeprefix(self._lead), tools)
        digest = hashlib.sha256(shown.tobytes() + sampled.tobytes())
        for call in turn.message.get("tool_calls", ()):
            digest.update(b"next")
            call["id"] = digest.hexdigest()[: len(CALL_ID)]
        return turn

    def _read(self, parser: Parser, prompt: str, response: str, tools: Tools) -> ParsedTurn:
        unseal = self._segmenter.unseal
        thought, answer = self._split(prompt, response)
        plain, text = self._message(thought, answer), unseal(answer).rstrip()
        try:
            found = parser(unseal(prompt) if thought is None else "", text, tools)
            # JSON can spell half a surrogate pair, which no file takes.
            found = json.loads(json.dumps(found, ensure_ascii=False).encode(errors="replace"))
            given = {**found, "role": "assistant", "content": found.get("content") or ""}
            parsed = read_message(given, "your reply")
            if not all(call["function"]["name"] for call in parsed.get("tool_calls", ())):
                raise BadMessage("it has no function's name")
        except Exception as error:  # The parsers raise whatever the text leads them into.
            return ParsedTurn(plain, _complaint(_cause(error)))
        if "tool_calls" not in parsed and "reasoning_content" not in parsed:
            return ParsedTurn(plain, _complaint(_FORMLESS) if self._begins_call(text) else None)
        thought = thought or parsed.get("reasoning_content")
        message = self._message(thought, self._segmenter.seal(parsed["content"]))
        message["content"] = message["content"].strip()
        if calls := parsed.get("tool_calls"):
            message["tool_calls"] = [{"type": "function", "function": c["function"]} for c in calls]
        elif self._begins_call(parsed["content"]):
            return ParsedTurn(message, _complaint(_FORMLESS))
        return ParsedTurn(message)

    def _begins_call(self, text: str) -> bool:
        return bool(self._opener and self._opener.search(text))

    def _split(self, prompt: str, response: str) -> tuple[str | None, str]:
        """The reasoning and the rest, less the turn's end. A call that is only mused on is none."""
        chat, end = self._chat, self._segmenter.last_control(response)
        ends = end == chat.end_of_turn or chat.ends_text(end)
        response = response.removesuffix(end if ends and end else chat.terminator)
        if channels := chat.channels:
            closer = self._segmenter.first_control(channels.closing)
            opened = prompt.rfind(channels.opening) > prompt.rfind(closer)
            opening = re.escape(channels.opening)
            closing = f"{re.escape(channels.closing)}|{re.escape(closer)}"
        else:
            opening, closing = _THINKING
            opened = bool(re.search(rf"(?:{opening})\s*\Z", prompt) or re.match(closing, response))
        start = rf"(?:\s*(?:{opening})){'?' * opened}"
        if thought := re.match(rf"{start}(.*?)(?:{closing}|\Z)", response, re.DOTALL):
            rest = response[thought.end() :]
            return thought[1], rest if channels else rest.lstrip()
        return None, response

    def _message(self, thought: str | None, answer: str) -> Message:
        without_controls = self._segmenter.without_controls
        if channels := self._chat.channels:
            message = channels.split("", answer)
        else:
            message = Message(role="assistant", content=without_controls(answer))
        if thought := without_controls(thought or "").strip():
            message["reasoning_content"] = thought
            message["content"] = message["content"].lstrip()
        return message

    def _write(self, calls: list[dict[str, Any]]) -> _Written:
        turn = Message(role="assistant", content="" if calls else "Answer")
        if calls:
            turn["tool_calls"] = [{"type": "function", "id": CALL_ID, "function": c} for c in calls]
        opening = self._chat.opening([QUESTION], _TOOLS)
        whole = self._chat.spoken([QUESTION], turn, _TOOLS)
        shared = os.path.commonprefix([opening, whole])  # noqa: RUF071 - by character is the point
        prompt = re.sub(r"<[^<>\s]*\Z", "", shared)  # The two may part in the middle of a tag.
        return _Written(prompt, whole[len(prompt) :], calls)

    def _choose(self, name: str | None, known: list[_Written]) -> tuple[str, Parser]:
        tokenizer, setting = self._vocabulary.tokenizer, self._chat.template.setting
        if name is not None:
            return name, self._named(name, known)
        if not known:
            raise InputError(
                f"{self._vocabulary.role}: the chat template leaves out a tool call, so its form "
                f"is unknown. Set {setting('tool_messages')} to text, or {setting('tool_parser')} "
                "to the name of one of vLLM's parsers."
            )
        if found := self._best(transformers_parsers(tokenizer), known):
            return found
        others = vllm_parsers(tokenizer)
        if found := self._best(others.items(), known):
            return found
        raise InputError(
            f"{self._vocabulary.role}: no parser of transformers{' or vLLM' * bool(others)} reads "
            f"a tool call as the chat template writes it: {self._shown(known[0])}. "
            f"{'Give' if others else 'Install vLLM, give'} the tokenizer a response_template, or "
            f"set {setting('tool_messages')} to text."
        )

    def _named(self, name: str, known: list[_Written]) -> Parser:
        key = self._chat.template.setting("tool_parser")
        parsers = vllm_parsers(self._vocabulary.tokenizer)
        if name not in parsers:
            fix = f"It has {', '.join(sorted(parsers))}" if parsers else "Install vLLM"
            raise InputError(f"{key}: found no vLLM parser {name!r}. {fix}, or leave the key out.")
        if known and not self._best([(name, parsers[name])], known):
            raise InputError(
                f"{key}: {name} does not read a tool call as the chat template writes it: "
                f"{self._shown(known[0])}. Leave the key out, and a parser that does is looked for."
            )
        return parsers[name]

    def _best(
        self, parsers: Iterable[tuple[str, Parser]], known: list[_Written]
    ) -> tuple[str, Parser] | None:
        """Of those that read the first known turn, the first that makes the fewest mistakes."""
        best, fewest = None, 2 * len(known)
        for name, parser in parsers:
            read = [self._read(parser, *turn[:2], _TOOLS).message for turn in known]
            wrong = [
                [call["function"] for call in message.get("tool_calls", ())] != turn.calls
                for message, turn in zip(read, known, strict=True)
            ]
            mistakes = sum(wrong) + any(message["content"] for message in read)
            if not wrong[0] and mistakes < fewest:
                best, fewest = (name, parser), mistakes
            if not fewest:
                break
        return best

    def _find_opener(self, call: _Written) -> re.Pattern[str] | None:
        """What shows that a call was begun. Most parsers take a bad one for plain text."""
        unseal = self._segmenter.unseal
        plain = unseal(self._write([]).response)
        before, _, after = unseal(self._split(*call[:2])[1]).partition(_NAME)
        marks = [*_TAG.findall(before), before.strip(), *_TAG.findall(after)]
        mark = next((each for each in marks if each not in plain), None)
        # Bare JSON is a call only at the start of a turn.
        return re.compile(r"\A\s*" * mark.startswith("{") + re.escape(mark)) if mark else None

    def _shown(self, turn: _Written) -> str:
        return f"{self._segmenter.unseal(turn.response)!r:.300}"


def _cause(error: BaseException) -> str:
    if isinstance(cause := error.__cause__ or error, json.JSONDecodeError):
        return f"it is not valid JSON ({cause.msg} at character {cause.pos})"
    if isinstance(error, BadMessage):
        return str(error).removeprefix("the tool calls of your reply: ")
    return _FORMLESS


def _complaint(cause: str) -> str:
    return f"Your tool call could not be parsed, so no tool was run: {cause}."
