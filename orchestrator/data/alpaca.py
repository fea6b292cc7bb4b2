"""Alpaca's layout: an instruction, an input that belongs to it, and an output."""

from collections.abc import Mapping
from typing import Any

from orchestrator.data.fields import CONVERSATION_KEYS, Fields
from orchestrator.data.records import fold


def from_alpaca(
    record: dict[str, Any], prompt_key: str, rename: Mapping[str, str]
) -> dict[str, Any]:
    """The record with its whole prompt under `prompt_key`, if that prompt is an instruction.

    Beside any other prompt, `input` is an ordinary column, such as a program's test input.
    """
    fields = Fields(record, "", prompt_key)
    renamed = (new for old, new in rename.items() if fold(old) == "instruction")
    instruction = fields.find(next(renamed, "instruction"))
    prompt = fields.find(prompt_key)
    if prompt is None and prompt_key == "prompt" and not fields.find(*CONVERSATION_KEYS):
        prompt = instruction
    if instruction is None or prompt != instruction or not isinstance(record[instruction], str):
        return record
    given = fields.get(fields.find("input") or "context")  # Dolly's name for it.
    parts = [record[instruction], "" if given is None else str(given)]
    whole = "\n\n".join(part for part in parts if part.strip())
    earlier = _turns(fields.get("history"))
    asked = [*earlier, {"role": "user", "content": whole}] if earlier else whole
    return record | {fields.find(prompt_key) or prompt_key: asked}


def _turns(history: Any) -> list[dict[str, Any]]:
    """From LLaMA-Factory's pairs of a question and its answer. Anything else is just a column."""
    pairs = history if isinstance(history, list) else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return []
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
