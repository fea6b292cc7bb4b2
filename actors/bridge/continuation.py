"""What a role's template writes between one turn of the policy and the next.

The template is run on a stand-in for the last turn and on the new messages, never on the history.
So a turn costs the same however many came before it, and no template can rewrite the earlier ones.
"""

import secrets
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from actors.bridge.chat import Chat
from actors.bridge.messages import as_dialogue
from actors.bridge.segmenter import Segmenter
from actors.bridge.template import CALL_ID, QUESTION, stand_in_call
from actors.errors import InputError
from actors.types.transcript import Message, Tools

_MARK = str(10**20 + secrets.randbits(64))
"""Shows where the last turn ends. Filters and JSON leave digits alone, and no text can guess it."""
_ANSWER: Message = {"role": "assistant", "content": _MARK}
OBSERVATION = "Observed"


def probes(tools: Tools) -> dict[str, list[Message]]:
    """By kind of observation: a turn, and an observation that every role has to write after it."""
    found = {"a later user message": [_ANSWER, Message(role="user", content=OBSERVATION)]}
    if tools:
        result = Message(role="tool", content=OBSERVATION, name="probe", tool_call_id=CALL_ID)
        found["a tool's result"] = [_calling([stand_in_call("probe", _MARK)]), result]
    return found


class Continuation:
    def __init__(self, chat: Chat, segmenter: Segmenter) -> None:
        self._chat = chat
        self._segmenter = segmenter

    def between(self, previous: Message, observed: list[Message], tools: Tools) -> str:
        """Sealed: the end of the previous turn, the observation, and the next turn's header."""
        turns = [_ANSWER]
        if results := list(takewhile(lambda message: message["role"] == "tool", observed)):
            # A call that could not be parsed has a result too: the error.
            calls = previous.get("tool_calls") or [_call_for(result) for result in results]
            turns = [_calling(calls), _calling(calls[-1:])]  # Some templates take only one.
        for turn in turns:
            with suppress(InputError):
                return self.after(turn, observed, tools)
        return self.after(_ANSWER, as_dialogue(observed, ()), ())

    def after(self, turn: Message, observed: list[Message], tools: Tools) -> str:
        """What follows the last thing that a model writes of a marked turn, short of its stop."""
        chat = self._chat
        window = chat.arrange([QUESTION, turn, *observed])
        assert not isinstance(window, str)
        if len(window) > 2:
            chat.require_whole(window, tools)
        _, found, rest = chat.opening(window, tools, prefills=len(window) > 2).rpartition(_MARK)
        if not found:
            raise chat.omission("the assistant's earlier turns")
        if "tool_calls" not in turn:
            return rest
        spoken = chat.spoken([QUESTION], turn).rpartition(_MARK)[2]
        call = spoken.removesuffix(self._segmenter.final_control(spoken) or chat.terminator)
        return rest[chat.template.agreement(call, rest) :]

    def unwritten(self, between: str, ending: str) -> str:
        """`between`, less the part that a turn with this sealed ending has written itself."""
        stop, closer = self._segmenter.final_control(ending), self._segmenter.first_control(between)
        text, _, rest = between.partition(closer) if closer else (between, "", "")
        if stop and text.strip() in ("", self._closing_text):
            if stop == closer:
                return rest
            # A model may end its turn with another token than the one that history has there.
            ends = stop in self._closers or self._chat.ends_text(stop)
            if ends and closer in self._closers:
                return rest.removeprefix(stop)
        ending = ending.removesuffix(stop)
        overlaps = range(min(len(ending), len(text)), -1, -1)
        written = text[: next(n for n in overlaps if ending.endswith(text[:n]))]
        return between if stop and written.isspace() else between.removeprefix(written)

    @cached_property
    def _plain(self) -> str:
        return self.after(_ANSWER, [QUESTION], ()).partition(QUESTION["content"])[0]

    @cached_property
    def _closers(self) -> set[str]:
        """The tokens that close an answer, last or earlier. Some templates only open turns."""
        last = self._chat.end_of_turn
        return {last, self._segmenter.first_control(self._plain)} - {""} if last else set()

    @cached_property
    def _closing_text(self) -> str:
        """Markup between an answer and the control token that follows it."""
        closer = self._segmenter.first_control(self._plain)
        return self._plain.partition(closer)[0].strip() if closer else ""


def _calling(calls: list[dict[str, Any]]) -> Message:
    """Results are written with their calls' names and ids, so those stay."""
    marked = [
        stand_in_call(call["function"]["name"], _MARK) | {"id": call.get("id", CALL_ID)}
        for call in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": marked}


def _call_for(result: Message) -> dict[str, Any]:
    call = stand_in_call(result.get("name", "unknown"), "")
    return call | {"id": result.get("tool_call_id", CALL_ID)}
