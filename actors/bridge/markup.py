"""Reading a prompt that is already written in a role's chat markup back into messages."""

import re
from functools import cached_property
from itertools import product

from actors.bridge.chat import Chat
from actors.bridge.messages import BadMessage, is_prefilled
from actors.bridge.template import STAND_IN
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.errors import InputError
from actors.types.transcript import Message, Prompt

ASSISTANT = "\n\nAssistant:"
"""What opens an answer in a transcript, such as those of Anthropic's HH data."""
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]{2,}\]")
Roles = tuple[str, ...]


def may_open_markup(prompt: Prompt) -> bool:
    """Whether its last text starts with a tag or a speaker's name, which takes no tokenizer."""
    text = (prompt if isinstance(prompt, str) else prompt[-1]["content"]).lstrip()
    return bool(_TAG.match(text) or re.match(r"(?i)\W*(human|user|system):", text))


class Markup:
    """Works on text as a file holds it, where control tokens have their own names."""

    def __init__(self, vocabulary: Vocabulary, config: TextConfig) -> None:
        self._chat = Chat(vocabulary, config)
        self._segmenter = vocabulary.segmenter
        self._start = vocabulary.tokenizer.bos_token or ""
        self._known: dict[Roles, list[str]] = {}

    @cached_property
    def header(self) -> str:
        """What lies between a question and its answer, up to its last tag or line break."""
        between = self._around(("user", "assistant", "user"))[1:2]
        asking = self._around(("user",))[1:]
        if not (between and asking):
            return ""
        shared = self._chat.template.agreement(*map(self._segmenter.seal, between + asking))
        return self._segmenter.unseal(self._segmenter.seal(between[0])[:shared]).rstrip(" ")

    def holds(self, text: str) -> bool:
        """Whether the text is a conversation, and not just a question that mentions a token."""
        if not self._wraps:
            return False
        text = self._bare(text)
        if text.startswith("Human:") and ASSISTANT in text:
            return True
        header = self.header.strip()
        opens = bool(self._openers) and text.startswith(self._openers)
        if _TAG.search(header):
            asks = text.rstrip().endswith((header, self._around(("user",))[-1].strip()))
            return asks or (opens and any(end in text for end in self._ends))
        return opens and bool(header) and header in text

    def read(self, text: str) -> list[Message]:
        """The messages from which the template writes this text."""
        bare = self._bare(text)
        most = bare.count(self.header.strip()) if self.header.strip() else 0
        for count, system, prefill in product((most, most + 1), (0, 1), (0, 1)):
            turns = ("user", "assistant") * count
            roles = ("system",) * system + turns[: len(turns) - 1 + prefill]
            if count and (messages := self._fit(bare, roles)):
                return messages
        if bare.startswith("Human:"):
            return _transcript(bare)
        raise BadMessage(
            "the prompt is written in chat markup, but the model's template writes no conversation "
            f"just like it, and would wrap it again. It writes {self._question!r:.400}. Give the "
            "prompt as a list of {role, content} or as the user's text alone, or set "
            "template_args to match"
        )

    def answer(self, text: str, continues: bool) -> str:
        """A response to such a prompt, without the markup that the template will write again."""
        end = self._segmenter.unseal(self._chat.terminator)
        text = text.rstrip().removesuffix(end)
        return text if continues else text.lstrip()

    def _fit(self, text: str, roles: Roles) -> list[Message] | None:
        if not (around := self._around(roles)):
            return None
        first, *between, last = around
        if not text.startswith(first := self._bare(first)):
            return None
        contents, rest = [], text[len(first) :]
        for markup in between:
            content, _, rest = rest.partition(markup)
            contents.append(content)
        # The generation prompt may be missing, or lack what it writes on the model's behalf.
        endings = [e for e in (last, self.header, *self._ends) if last.startswith(e) and e.strip()]
        ending = next((e.rstrip() for e in endings if rest.rstrip().endswith(e.rstrip())), "")
        contents.append(rest.rstrip().removesuffix(ending) if ending else rest)
        messages = [Message(role=r, content=c) for r, c in zip(roles, contents, strict=True)]
        forged = any(tag in content for content in contents for tag in self._tags)
        if forged or not all(content.strip() for content in contents):
            return None
        written = self._bare(self._write(messages))
        same = written == text if is_prefilled(messages) else written.startswith(text.rstrip())
        return messages if same else None

    def _around(self, roles: Roles) -> list[str]:
        """[roles + 1] The markup around each message's text. Empty if there is no such prompt."""
        if roles not in self._known:
            try:
                text = self._write([Message(role=role, content=STAND_IN) for role in roles])
            except InputError:
                text = ""
            parts = text.split(STAND_IN)
            self._known[roles] = parts if len(parts) == len(roles) + 1 and all(parts[1:-1]) else []
        return self._known[roles]

    def _write(self, messages: list[Message]) -> str:
        return self._segmenter.unseal(self._chat.opening(messages))

    def _bare(self, text: str) -> str:
        return text.lstrip().removeprefix(self._start).lstrip()

    @cached_property
    def _wraps(self) -> bool:
        """Whether there is a template, and it writes anything around a question."""
        return self._chat.templated and [*map(self._bare, self._around(("user",)))] != ["", ""]

    @property
    def _question(self) -> str:
        return "QUESTION".join(self._around(("user",)))

    @cached_property
    def _tags(self) -> set[str]:
        """Those between turns, which no message's own text would hold."""
        between = "".join(self._around(("user", "assistant", "user"))[1:-1])
        return {tag for tag in _TAG.findall(between) if "think" not in tag.lower()}

    @cached_property
    def _ends(self) -> list[str]:
        """The header up to its first tag, which closes the user's turn."""
        return [self.header[: tag.end()]] if (tag := _TAG.search(self.header)) else []

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """How a conversation begins: with the template's first tag, or else with its first word."""
        firsts = (self._around(roles)[:1] for roles in (("user",), ("system", "user")))
        starts = [self._bare(first[0]) for first in firsts if first and self._bare(first[0])]
        return tuple(tag[0] if (tag := _TAG.match(s)) else s.split()[0] for s in starts)


def _transcript(text: str) -> list[Message]:
    """From `Human:` and `Assistant:` lines. A last answer with no text is still to be written."""
    messages: list[Message] = []
    parts = _SPEAKER.split(text)[1:]
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        earlier = [messages.pop()["content"]] if messages and messages[-1]["role"] == role else []
        messages.append(Message(role=role, content="\n\n".join([*earlier, content.strip()])))
    return messages if messages[-1]["content"] else messages[:-1]
