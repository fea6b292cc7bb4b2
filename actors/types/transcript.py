"""What crosses between roles, and what each role's codec makes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["eos", "stop", "length"]


class Message(TypedDict):
    """One turn, as OpenAI writes it. Any other keys reach the template too."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    """Each is `{type, function: {name, arguments}}`, and the arguments are an object."""
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


Prompt = str | list[Message]
"""If the last message is the assistant's, it is a prefill: the response continues that turn."""
Reply = str | Message
"""An assistant's turn. It is a message only if it has reasoning or tool calls."""
Tools = Sequence[dict[str, Any]]
"""The JSON schemas of the functions that the assistant may call."""


def _no_ids() -> Ints:
    return np.empty(0, np.int32)


@dataclass(frozen=True, slots=True)
class Row:
    """One prompt of the data."""

    prompt: Prompt
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns."""
    name: str = "a sample"
    """How messages refer to it, such as "prompts.jsonl row 7"."""
    tools: Tools = ()
    given_text: str | None = None
    """The text that the data holds, if `prompt` is messages that were made from it."""

    @property
    def given_prompt(self) -> Prompt:
        """For rules and servers: its type depends on neither a template nor another column."""
        return self.prompt if self.given_text is None else self.given_text


@dataclass(frozen=True, slots=True)
class Cue:
    """What a turn answers, where that is not its row's prompt."""

    observed: Prompt
    """The messages since the turn `after`, or else the whole prompt."""
    tools: Tools = ()
    after: int | None = None
    """The turn that it continues. None: it starts a sequence, which keeps these tools."""


@dataclass(frozen=True, slots=True, eq=False)
class Transcript:
    """A turn of the policy and the turns before it, in a form that belongs to no vocabulary.

    The fields are those of one turn: in a whole episode, the last. `turns` has them all.
    """

    row: Row
    response: bytes
    """Bytes, because a token may hold half a character."""
    finish: Finish = "eos"
    ends: Ints = field(default_factory=_no_ids)
    """[actions] Offset into `sampled` at which each action ends."""
    prompt_ids: Ints = field(default_factory=_no_ids)
    """[prompt tokens] What the policy was shown, since the turn that this one continues."""
    action_ids: Ints = field(default_factory=_no_ids)
    """[actions] What the policy sampled."""
    fingerprint: str = ""
    """Of the tokenizer that the ids belong to. Empty for text that no policy sampled."""
    tail: bytes = b""
    """The stop string that ended the response, and whatever was sampled after it."""
    turn: Message | None = None
    """The response in its parts, where control tokens or the data keep them apart."""
    cue: Cue | None = None
    earlier: tuple["Transcript", ...] = ()
    """The episode's other turns, in order, each with none of its own."""

    @classmethod
    def of(cls, row: Row, reply: Reply, finish: Finish = "eos") -> Self:
        """For a response that no policy sampled."""
        text, turn = (reply, None) if isinstance(reply, str) else (reply["content"], reply)
        return cls(row, text.encode(errors="replace"), finish, turn=turn)

    @staticmethod
    def joined(turns: Mapping[int, "Transcript"]) -> "Transcript":
        """The episode of these turns. They are numbered anew, so the numbers may have gaps."""
        places = {number: place for place, number in enumerate(sorted(turns))}
        row, ordered = turns[min(turns)].row, []
        for number in places:
            cue = turns[number].cue
            if cue and cue.after is not None:
                cue = replace(cue, after=places[cue.after])
            ordered.append(replace(turns[number], row=row, cue=cue))  # One row is pickled once.
        return replace(ordered[-1], earlier=tuple(ordered[:-1]))

    @property
    def turns(self) -> tuple["Transcript", ...]:
        """Every turn of the episode, each alone, in the order of its per-action arrays."""
        return (*self.earlier, replace(self, earlier=())) if self.earlier else (self,)

    @property
    def lineage(self) -> list["Transcript"]:
        """The turns that lead to this one, from the start of its sequence, and then itself."""
        turns = [self]
        while self.earlier and (after := turns[-1].after) is not None:
            turns.append(self.earlier[after])
        return turns[::-1]

    @property
    def after(self) -> int | None:
        return self.cue.after if self.cue else None

    @property
    def prompt(self) -> Prompt:
        """What this turn answers: a whole prompt, or the messages since the turn `after`."""
        return self.cue.observed if self.cue else self.row.prompt

    @property
    def observed(self) -> list[Message]:
        """`prompt`, as messages."""
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    @property
    def tools(self) -> Tools:
        """Those that its sequence began with."""
        first = self.lineage[0]
        return first.cue.tools if first.cue else first.row.tools

    @property
    def tokens(self) -> int:
        """How many the policy was shown or sampled, in all turns."""
        return sum(len(turn.prompt_ids) + len(turn.action_ids) for turn in (*self.earlier, self))

    @property
    def action_bytes(self) -> list[bytes]:
        """[actions] What each action of this turn spells."""
        sampled, ends = self.sampled, self.ends.tolist()
        return [sampled[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    @property
    def sampled(self) -> bytes:
        """All that the actions spell. A critic must not learn early that a stop string is due."""
        return self.response + self.tail

    @property
    def text(self) -> str:
        """The answer, without reasoning that `turn` holds apart."""
        return self.turn["content"] if self.turn else self.response.decode(errors="replace")

    @property
    def message(self) -> Message:
        """The response as an assistant's message, with any reasoning and tool calls."""
        return self.turn or {"role": "assistant", "content": self.text}

    @property
    def messages(self) -> list[Message]:
        """The whole conversation that leads to this turn, and the turn."""
        return [message for turn in self.lineage for message in (*turn.observed, turn.message)]


class Stretch(NamedTuple):
    """Where a sequence holds the response of a turn that it reads."""

    turn: int
    start: int
    stop: int
    reads: int
    """How many of the sequence's reads are this turn's."""


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """One sequence in a role's own vocabulary."""

    ids: Ints
    """[tokens]"""
    prompt_length: int
    """How many leading ids come from the prompt alone, so that samples may share them."""
    reads: Ints
    """[outputs] Positions whose output the role wants, in order; one may repeat.

    A language model gives the log-prob of `ids[read + 1]`. A critic or scorer gives its head's
    output at `read`.
    """
    counts: Mapping[str, float] = field(default_factory=dict)
    """What the crossing cost, for the metrics."""
    token_types: Ints | None = None
    """[tokens] Which text of a pair each token belongs to, for a model that is told so."""
    stretches: Sequence[Stretch] = ()
    """The turns of an episode that the reads belong to, in their order."""
