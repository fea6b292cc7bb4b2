"""What a chat template leaves out of a conversation. Templates skip what they do not know."""

from typing import NamedTuple

from actors.bridge.messages import SYSTEM_ROLES
from actors.bridge.template import CALL_ID, Template, stand_in_call
from actors.types.transcript import Message

REASONING = "the assistant's reasoning"
SYSTEM = "a system message"
_QUESTIONS = "the user's messages"


class Outline(NamedTuple):
    """All of a turn that decides which of its parts a template writes."""

    role: str
    speaks: bool
    reasons: bool
    calls: int


def outline(messages: list[Message]) -> tuple[Outline, ...]:
    return tuple(
        Outline(
            m["role"], bool(m["content"]), "reasoning_content" in m, len(m.get("tool_calls", ()))
        )
        for m in messages
    )


def omissions(template: Template, turns: tuple[Outline, ...], has_tools: bool) -> list[str]:
    """The kinds of part that are lost from conversations of this outline.

    An earlier turn's reasoning, and its remarks beside a call, are left out by design.
    """
    kinds: dict[str, str] = {}

    def stand_in(kind: str = "") -> str:
        kinds[text := f"Part{len(kinds)}x"] = kind
        return text

    answered = turns[-1].role == "assistant"
    by_role = dict.fromkeys(SYSTEM_ROLES, SYSTEM) | {"user": _QUESTIONS, "tool": "a tool's result"}
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        last = answered and number == len(turns)
        kind = "the text beside a tool call" if last and turn.calls else by_role.get(turn.role, "")
        message = Message(role=turn.role, content=stand_in(kind) if turn.speaks else "")
        if turn.reasons:
            message["reasoning_content"] = stand_in(REASONING if last else "")
        if turn.calls:
            parts = ((stand_in("a tool call"), stand_in("a tool call")) for _ in range(turn.calls))
            message["tool_calls"] = [stand_in_call(*each) for each in parts]
        if turn.role == "tool":
            message |= {"name": "probe", "tool_call_id": CALL_ID}
        messages.append(message)
    tools = [_tool(stand_in("the tools"))] if has_tools else []

    text = template.write(messages, tools, to_answer=not answered)
    questions = [part in text for part, kind in kinds.items() if kind == _QUESTIONS]
    lost = [kind for part, kind in kinds.items() if part not in text]
    if questions and not any(questions):  # It was made to show the response alone.
        lost = [kind for kind in lost if kind == REASONING]
    return [kind for kind in dict.fromkeys(lost) if kind not in ("", _QUESTIONS)]


def _tool(name: str) -> dict[str, object]:
    properties = {"key": {"type": "string", "description": "A key"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": name, "description": "A tool", "parameters": parameters}
    return {"type": "function", "function": function}
