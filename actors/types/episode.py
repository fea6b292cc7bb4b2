"""What an environment and the driver tell each other while an episode is played."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from actors.types.transcript import Finish, Message, Prompt, Tools

Ending = Literal["done", "max_turns", "max_tokens"]
COUNTS = (
    *("max_turns", "max_tokens", "observations_cut", "timeouts", "retries", "replays"),
    *("close_errors", "tool_calls", "bad_calls", "rewrites", "unscored"),
)
"""The keys of `Ended.counts`."""


@dataclass(frozen=True, slots=True)
class Ask:
    """An environment wants a turn of the policy. Turns are numbered from 0, in this order.

    An agent may have several under way, and go on after one that got no answer.
    """

    turn: int
    after: int | None
    """The turn that it continues. None: it starts a sequence."""
    observed: Prompt
    """The messages since that turn, or else the whole prompt."""
    tools: Tools = ()
    limit: int | None = None
    """Ends the turn before `rollout.max_new_tokens`."""


@dataclass(frozen=True, slots=True)
class Answer:
    """The policy's turn."""

    message: Message
    """With its tool calls parsed, if there were tools."""
    finish: Finish = "eos"
    malformed: str | None = None
    """Why a tool call that it began could not be parsed."""
    prompt_tokens: int = 0
    """All that the policy had read before the turn."""
    actions: int = 0


@dataclass(frozen=True, slots=True)
class Ended:
    """An environment's account of an episode."""

    rewards: Mapping[int, float] = field(default_factory=dict)
    """By turn."""
    ending: Ending = "done"
    error: str | None = None
    """Why it could not be played."""
    counts: Mapping[str, float] = field(default_factory=dict)
    """Summed into the metrics."""


Policy = Callable[[Ask], Awaitable[Answer | None]]
"""None: the episode's token limit leaves no room for the turn."""
