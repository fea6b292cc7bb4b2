"""How one role writes a conversation down. All text that leaves here is sealed."""

from functools import cached_property
from typing import Any

from actors.bridge.transcript import Message, Prompt
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.errors import InputError

_QUESTION: list[Message] = [{"role": "user", "content": "Question"}]
_STAND_IN = "\ufdd2answer\ufdd3"
"""Takes an answer's place, to show what a template writes around it."""


class Chat:
    def __init__(self, vocabulary: Vocabulary, config: TextConfig) -> None:
        self._vocabulary = vocabulary
        self._segmenter = vocabulary.segmenter
        self._config = config
        self.templated = bool(vocabulary.tokenizer.chat_template)

    def arrange(self, prompt: Prompt) -> Prompt:
        """The prompt as this role takes it: plain text stays plain only without a template."""
        if isinstance(prompt, str):
            return [{"role": "user", "content": prompt}] if self.templated else prompt
        if self._config.system_messages == "keep":
            return prompt
        turns: list[Message] = []
        waiting: list[str] = []
        for message in prompt:
            if message["role"] != "system":
                content = "\n\n".join([*waiting, message["content"]])
                turns.append({**message, "content": content})
                waiting = []
            elif self._config.system_messages == "merge":
                waiting.append(message["content"])
        if waiting or not turns:
            turns.append({"role": "user", "content": "\n\n".join(waiting)})
        return turns

    def opening(self, prompt: Prompt) -> str:
        """An arranged prompt, up to where the response starts."""
        if isinstance(prompt, str):
            return prompt
        if self.templated:
            return self._render(prompt, add_generation_prompt=True)
        end = self.terminator if self._vocabulary.causal else ""
        return "".join(
            f"{turn['content']}{end if turn['role'] == 'assistant' else ''}\n\n" for turn in prompt
        )

    def exchange(self, prompt: Prompt, response: str) -> str:
        """An arranged prompt and its response, as a finished conversation."""
        end = self._segmenter.seal(self._config.terminator or "")
        if isinstance(prompt, str) or not self.templated:
            return self.opening(prompt) + response + end
        if not self._around_answer:
            role = self._vocabulary.role
            raise InputError(
                f"{role}: the chat template leaves out the assistant's message. "
                f"Set {role}.template to one that writes every message's content."
            )
        text = self._render([*prompt, {"role": "assistant", "content": response}])
        return text if end in self._around_answer[1] else text + end

    @cached_property
    def end_of_turn(self) -> str:
        """The control token with which the template closes an answer, or nothing."""
        return self._segmenter.first_control(self._around_answer[1]) if self._around_answer else ""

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
        opening = self.opening(_QUESTION)
        return opening[_agreement(opening, self._around_answer[0]) :].strip()

    def lead(self, prompt: Prompt) -> str:
        """The space before a response, where the template or the tokenizer writes it, or none."""
        if self.templated:
            return self._template_lead
        return self._lead_after("", "") if prompt == "" else ""

    def answers(self, prompt: Prompt) -> list[tuple[int, int]]:
        """Where each assistant turn lies in `opening(prompt)`, in characters, with its ending."""
        if isinstance(prompt, str):
            return []
        text, places = self.opening(prompt), []
        end = self.end_of_turn if self.templated else self.terminator
        for index, turn in enumerate(prompt):
            if turn["role"] != "assistant":
                continue
            marked = prompt.copy()
            marked[index] = {**turn, "content": _STAND_IN}
            before, found, after = self.opening(marked).partition(_STAND_IN)
            if not found:
                continue
            start = _agreement(text, before)
            stop = len(text) - _agreement(text[start:][::-1], after[::-1])
            for ending in filter(None, (end, self.terminator)):
                if text.startswith((ending, f" {ending}"), stop):
                    stop = text.index(ending, stop) + len(ending)
                    break
            places.append((start, stop))
        return places

    @cached_property
    def _around_answer(self) -> tuple[str, str] | None:
        """What the template writes before and after an answer, if it writes answers at all."""
        if not self.templated:
            return None
        text = self._render([*_QUESTION, {"role": "assistant", "content": _STAND_IN}])
        before, found, after = text.partition(_STAND_IN)
        return (before, after) if found else None

    @cached_property
    def _template_lead(self) -> str:
        opening = self.opening(_QUESTION)
        spaced = self._around_answer and self._around_answer[0] == f"{opening} "
        return self._lead_after(opening, " " if spaced else "")

    def _lead_after(self, opening: str, gap: str) -> str:
        if opening[-1:].isspace():
            return ""
        spelled = self._segmenter.spell(self._segmenter.encode(f"{opening}{gap}a"))
        return " " if spelled.endswith(b" a") else ""

    def _render(self, messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        try:
            markup = self._vocabulary.tokenizer.apply_chat_template(
                self._shield(messages), tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, and may raise anything.
            role, speakers = self._vocabulary.role, [message["role"] for message in messages]
            fix = f"{role}.template to one that takes these messages"
            if "system" in speakers:
                fix = f"{role}.system_messages to merge or drop, or {fix}"
            raise InputError(
                f"{role}: the chat template fails on messages from {', '.join(speakers)} "
                f"({error}). Set {fix}."
            ) from error
        return self._segmenter.seal(markup)

    def _shield(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._segmenter.shield(value)
        if isinstance(value, dict):
            return {key: self._shield(item) for key, item in value.items()}
        return [self._shield(item) for item in value] if isinstance(value, list) else value


def _agreement(first: str, second: str) -> int:
    """How many leading characters two texts share."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
