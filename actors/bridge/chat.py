"""How one role writes a conversation down. All text that leaves here is sealed."""

import re
from functools import cached_property, lru_cache, partial

from actors.bridge.channels import Channels
from actors.bridge.messages import (
    SYSTEM_ROLES,
    as_text,
    is_prefilled,
    tools_as_text,
    whole_turn,
    with_reasoning_as_text,
)
from actors.bridge.omissions import REASONING, SYSTEM, omissions, outline
from actors.bridge.template import QUESTION, STAND_IN, Template
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.errors import InputError
from actors.types.transcript import Message, Prompt, Tools

_THINKING_TAG = re.compile(r"</?think>")


class Chat:
    def __init__(self, vocabulary: Vocabulary, config: TextConfig) -> None:
        self._vocabulary = vocabulary
        self._segmenter = vocabulary.segmenter
        self._config = config
        self.templated = bool(vocabulary.tokenizer.chat_template)
        self.template = Template(vocabulary, config)
        self._omissions = lru_cache(1024)(partial(omissions, self.template))

    def arrange(self, prompt: Prompt) -> Prompt:
        """The prompt as this role takes it: plain text stays plain only without a template."""
        if isinstance(prompt, str):
            return [{"role": "user", "content": prompt}] if self.templated else prompt
        if self._config.system_messages == "keep":
            return prompt
        turns: list[Message] = []
        waiting: list[str] = []
        for message in prompt:
            if message["role"] not in SYSTEM_ROLES:
                content = "\n\n".join([*waiting, message["content"]])
                turns.append({**message, "content": content})
                waiting = []
            elif self._config.system_messages == "merge":
                waiting.append(message["content"])
        if waiting or not turns:
            turns.append({"role": "user", "content": "\n\n".join(waiting)})
        return turns

    def opening(self, prompt: Prompt, tools: Tools = (), *, prefills: bool = True) -> str:
        """An arranged prompt, up to where the response starts.

        Unless it `prefills`, an assistant's last turn is closed, and another one opens.
        """
        if prefills and isinstance(prompt, list) and is_prefilled(prompt):
            *before, start = prompt
            if "reasoning_content" in start and not start["content"]:
                start = start | {"reasoning_content": start["reasoning_content"] + STAND_IN}
            else:
                start = start | {"content": start["content"] + STAND_IN}
            return self.spoken(before, start, tools).rpartition(STAND_IN)[0]
        if isinstance(prompt, list) and self.templated:
            return self.template.write(prompt, tools, to_answer=True)
        declared = f"{tools_as_text(tools)}\n\n" if tools else ""
        if isinstance(prompt, str):
            return declared + prompt
        end = self.terminator if self._vocabulary.causal else ""
        return declared + "".join(
            f"{as_text(turn)}{end if turn['role'] == 'assistant' else ''}\n\n" for turn in prompt
        )

    def exchange(self, prompt: Prompt, reply: Message, tools: Tools = ()) -> str:
        """An arranged prompt and its response, as a finished conversation."""
        prompt, reply = whole_turn(prompt, reply)
        end = self._segmenter.seal(self._config.terminator or "")
        if isinstance(prompt, str) or not self.templated:
            return self.opening(prompt, tools) + as_text(reply) + end
        if not self._around_answer:
            raise InputError(
                f"{self._vocabulary.role}: the chat template leaves out the assistant's message. "
                f"Set {self.template.setting('template')} to one that writes every message's "
                "content."
            )
        text = self.template.write([*prompt, self.writable(reply)], tools)
        return text if end in self._around_answer[1] else text + end

    def spoken(self, prompt: Prompt, reply: Message, tools: Tools = ()) -> str:
        """An arranged prompt and its response, up to where a model that writes it stops."""
        prompt, reply = whole_turn(prompt, reply)
        opening = self.opening(prompt, tools)
        if isinstance(prompt, str) or not self._around_answer:
            return opening + as_text(reply) + self.terminator
        reply = self.writable(reply)
        text = self.template.write([*prompt, reply], tools)
        start = self.template.agreement(opening, text)
        if start < len(opening) and start < self._history_length(prompt, tools, opening):
            # The template moves things once there is an answer. The model met them unmoved.
            asking, alone = self.opening([QUESTION]), self.template.write([QUESTION, reply])
            header = self.template.agreement(asking, alone)
            text = opening.removesuffix(asking[header:]) + alone[header:]
            start = len(text) - len(alone[header:])
        if not _keeps_thoughts(text[start:], reply["content"]):
            content = reply["content"]
            if self.prefill and content.startswith(self.prefill):
                content = content.removeprefix(self.prefill).lstrip()
            return opening + as_text(reply | {"content": content}) + self.terminator
        return self._stopped(text, self._around_answer[1])

    def writable(self, reply: Message) -> Message:
        """With its reasoning in its text, if the template has no place of its own for it."""
        if "reasoning_content" not in reply or not self.templated:
            return reply
        lost = REASONING in self._omissions(outline([QUESTION, reply]), False)
        return with_reasoning_as_text(reply) if lost else reply

    def require_whole(self, messages: Prompt, tools: Tools) -> None:
        """Refuse arranged messages of which the template would leave a part out."""
        if isinstance(messages, str) or not self.templated:
            return
        if not (lost := self._omissions(outline(messages), bool(tools))):
            return
        setting = self.template.setting
        fix = {
            REASONING: "Move it into the message's content, in the model's own tags",
            SYSTEM: f"Set {setting('system_messages')} to merge or drop",
        }.get(lost[0], f"Set {setting('tool_messages')} to text")
        raise self.omission(lost[0], fix)

    def omission(self, part: str, fix: str = "") -> InputError:
        start = f"{fix}, or set" if fix else "Set"
        return InputError(
            f"{self._vocabulary.role}: the chat template leaves out {part}. "
            f"{start} {self.template.setting('template')} to one that writes everything."
        )

    @cached_property
    def channels(self) -> Channels | None:
        return Channels.probe(self.template, self._segmenter) if self._around_answer else None

    @cached_property
    def end_of_turn(self) -> str:
        """The control token with which the template closes an answer, or nothing."""
        after = self._around_answer[1] if self._around_answer else ""
        # A token that also closes the reasoning would stop a model before its answer.
        inner = self._segmenter.first_control(self.channels.closing) if self.channels else ""
        first_control = self._segmenter.first_control
        return first_control(after.replace(inner, "")) or first_control(after)

    @cached_property
    def terminator(self) -> str:
        """What a language model writes when it has finished."""
        if self._config.terminator is not None:
            return self._segmenter.seal(self._config.terminator)
        tokenizer = self._vocabulary.tokenizer
        end_of_text = tokenizer.eos_token or tokenizer.sep_token or ""
        return self.end_of_turn or self._segmenter.seal(end_of_text)

    @cached_property
    def prefill(self) -> str:
        """What the template writes on the model's behalf, such as a thinking tag."""
        if not self._around_answer:
            return ""
        opening = self.opening([QUESTION])
        history = self._history_length([QUESTION], (), opening)
        if tag := _THINKING_TAG.search(opening, history):
            return opening[tag.start() :].strip()
        return opening[self.template.agreement(opening, self._around_answer[0]) :].strip()

    def lead(self, prompt: Prompt) -> str:
        """The space before a response, where the template or the tokenizer writes it, or none."""
        if is_prefilled(prompt):
            return ""
        if self.templated:
            return self._template_lead
        return self._lead_after("", "") if prompt == "" else ""

    def ends_text(self, sealed: str) -> bool:
        """Whether it holds an id at which the model's own configs stop sampling."""
        return not set(self._vocabulary.end_ids).isdisjoint(self._segmenter.encode_more(sealed))

    def _history_length(self, prompt: list[Message], tools: Tools, opening: str) -> int:
        """Where in `opening` the generation prompt starts."""
        return self.template.agreement(opening, self.template.write(prompt, tools))

    def _stopped(self, text: str, after_answer: str) -> str:
        """Without what a template writes once the model has stopped, such as a line break."""
        if not text.endswith(after_answer):  # A tool call may end in a token of its own.
            text = text.rstrip()
            return text if self._segmenter.final_control(text) else text + self.terminator
        text = text.removesuffix(after_answer)
        if self._config.terminator is not None:
            return text + self.terminator
        if not self.end_of_turn:  # Plain text may close an answer, as `</assistant>` does.
            closing = after_answer.rstrip()
            return text + closing + self.terminator * (not self.ends_text(closing))
        before, end, rest = after_answer.partition(self.end_of_turn)
        # An answer may have a closing token of its own, before the one that ends a text.
        following = self._segmenter.first_control(rest)
        ends = [self.ends_text(token) for token in (end, following)]
        both = ends == [False, True] and rest.startswith(following)
        return text + before + end + following * both

    @cached_property
    def _around_answer(self) -> tuple[str, str] | None:
        """What the template writes before and after an answer, if it writes answers at all."""
        if not self.templated:
            return None
        text = self.template.write([QUESTION, {"role": "assistant", "content": STAND_IN}])
        before, found, after = text.partition(STAND_IN)
        return (before, after) if found else None

    @cached_property
    def _template_lead(self) -> str:
        opening = self.opening([QUESTION])
        spaced = self._around_answer and self._around_answer[0] == f"{opening} "
        return self._lead_after(opening, " " if spaced else "")

    def _lead_after(self, opening: str, gap: str) -> str:
        if opening[-1:].isspace():
            return ""
        spelled = self._segmenter.spell(self._segmenter.encode(f"{opening}{gap}a"))
        return " " if spelled.endswith(b" a") else ""


def _keeps_thoughts(written: str, content: str) -> bool:
    """Templates that are meant for history strip `<think>` text, and none expects it unclosed."""
    if "<think>" in content and "</think>" not in content:
        return False
    parts = _THINKING_TAG.split(content)
    return len(parts) == 1 or all(part.strip() in written for part in parts)
