"""Telling reasoning from the answer, where a template keeps them apart with control tokens."""

import re
from dataclasses import dataclass
from typing import Self

from actors.bridge.segmenter import Segmenter
from actors.bridge.template import QUESTION, STAND_IN, Template, stand_in_call
from actors.errors import InputError
from actors.types.transcript import Message


@dataclass(frozen=True)
class Channels:
    """Sealed text that the model itself writes around the parts of its turn."""

    opening: str
    """Before its reasoning."""
    closing: str
    """After its reasoning, up to the next part's own header."""
    answering: str
    """Before its answer, whether or not it reasoned."""
    segmenter: Segmenter

    @classmethod
    def probe(cls, template: Template, segmenter: Segmenter) -> Self | None:
        """None if the template writes no reasoning, or marks it with text such as `<think>`."""
        plain = Message(role="assistant", content=STAND_IN)
        reasoned = plain | {"reasoning_content": STAND_IN}
        # Some templates keep reasoning only on the way to a tool call.
        calling = reasoned | {"content": "", "tool_calls": [stand_in_call(STAND_IN, "")]}
        for turn in (reasoned, calling):
            try:
                before, between, _, *_ = template.write([QUESTION, turn]).split(STAND_IN)
            except (InputError, ValueError):
                continue
            opener, closer = segmenter.last_control(before), segmenter.first_control(between)
            prompt = template.write([QUESTION], to_answer=True)
            unreasoned = template.write([QUESTION, plain]).partition(STAND_IN)[0]
            header = template.agreement(prompt, unreasoned)
            # The prompt may open the reasoning itself, and so may a turn that has none.
            start = min(template.agreement(prompt, before), header, before.rfind(opener))
            if not (opener and closer):
                return None
            opened = start == before.rfind(opener) and unreasoned.startswith(before)
            answering = unreasoned[header:] if not opened else ""
            answering = answering if segmenter.first_control(answering) else ""
            closing = between.removesuffix(answering) if turn is reasoned else closer
            return cls(before[start:].strip(), closing.strip(), answering, segmenter)
        return None

    def split(self, prompt: str, response: str) -> Message:
        """From sealed text. A response that is cut off while it reasons has no answer."""
        closer = self.segmenter.first_control(self.closing)
        reasoning = prompt.rfind(self.opening) > prompt.rfind(closer)
        ends = "|".join(map(re.escape, (self.closing, closer)))
        thought = re.compile(rf"{re.escape(self.opening)}(.*?)(?:{ends}|\Z)", re.DOTALL)
        parts = thought.split(self.opening * reasoning + response)
        answer = "".join(parts[::2])
        if self.answering:
            answer = answer.replace(self.answering, "")
        turn = Message(role="assistant", content=self.segmenter.without_controls(answer))
        if len(parts) > 1:
            thoughts = (self.segmenter.without_controls(part).strip() for part in parts[1::2])
            turn["reasoning_content"] = "\n\n".join(thoughts)
            turn["content"] = turn["content"].lstrip()
        return turn
