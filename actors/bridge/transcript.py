"""What crosses between roles, and what each role's codec makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["eos", "stop", "length"]


class Message(TypedDict):
    role: str
    content: str


Prompt = str | list[Message]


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


@dataclass(frozen=True, slots=True, eq=False)
class Transcript:
    """A prompt and the policy's response, in a form that belongs to no vocabulary."""

    row: Row
    response: bytes
    """Bytes, because a token may hold half a character."""
    finish: Finish = "eos"
    ends: Ints = field(default_factory=_no_ids)
    """[actions] Offset into `sampled` at which each action ends."""
    prompt_ids: Ints = field(default_factory=_no_ids)
    """[prompt tokens] What the policy was shown."""
    action_ids: Ints = field(default_factory=_no_ids)
    """[actions] What the policy sampled."""
    fingerprint: str = ""
    """Of the tokenizer that the ids belong to. Empty for text that no policy sampled."""
    tail: bytes = b""
    """The stop string that ended the response, and whatever was sampled after it."""

    @property
    def sampled(self) -> bytes:
        """All that the actions spell. A critic must not learn early that a stop string is due."""
        return self.response + self.tail

    @property
    def text(self) -> str:
        return self.response.decode(errors="replace")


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
