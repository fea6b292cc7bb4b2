"""How rewarders read a row: nested columns, its label, and its prompt as one string."""

import json
from collections.abc import Collection, Iterable, Mapping
from itertools import dropwhile
from typing import Any

from actors.bridge.messages import as_text, is_prefilled
from actors.types.transcript import Message, Prompt, Row, Transcript

VERL_LABEL = "reward_model.ground_truth"


def column(row: Row, key: str) -> Any:
    """The value under `key`, where dots lead into nested columns. None if there is none."""
    if key in row.columns:
        return row.columns[key]
    value: Any = row.columns
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def value_text(value: Any) -> str:
    """Values are compared and named as text: a CSV file's 1 is "1", and a config's is not."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def label(row: Row, key: str, default: Any = None) -> Any:
    """The expected answer: under `key`, or else where verl's layout keeps it."""
    found = (column(row, place) for place in (key, VERL_LABEL))
    return next((value for value in found if value is not None), default)


def missing_columns(
    setting: str, keys: Iterable[str], columns: Collection[str] | None
) -> list[str]:
    """A problem for each key that the data lacks. None for `columns` means that it is unknown."""
    if columns is None:
        return []
    return [
        f"{setting}: the data has no column {key!r}. Beside the prompt it has {sorted(columns)}"
        for key in keys
        if key not in columns and key.partition(".")[0] not in columns
    ]


def missing_label(setting: str, key: str, columns: Collection[str] | None) -> list[str]:
    """A problem if `label` would find nothing in this data."""
    if not missing_columns(setting, [VERL_LABEL], columns):
        return []
    return missing_columns(setting, [key], columns)


def earlier_turns(sample: Transcript) -> list[Message] | None:
    """All that comes before an episode's last turn. None if that is just the row's prompt."""
    before = sample.messages[:-1]
    return None if before == _as_messages(sample.row.prompt) else before


def context(sample: Transcript) -> Prompt:
    """What the last turn answers. For one response, that is the prompt as it was given."""
    return earlier_turns(sample) or sample.row.given_prompt


def completion(sample: Transcript) -> list[Message]:
    """The turns and observations that follow the row's prompt."""
    prompt, messages = _as_messages(sample.row.prompt), sample.messages
    if messages[: len(prompt)] == prompt:
        return messages[len(prompt) :]
    return list(dropwhile(lambda turn: turn["role"] != "assistant", messages))


def _as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def prompt_text(prompt: Prompt) -> str:
    """The prompt as text that the response can follow, in no model's markup."""
    if isinstance(prompt, str):
        return prompt
    lines = "\n".join(f"{turn['role']}: {as_text(turn)}" for turn in prompt)
    return lines if is_prefilled(prompt) else f"{lines}\nassistant: "


def response_parts(sample: Transcript) -> dict[str, Any]:
    """What a response holds beside its answer, under the keys of an assistant's message."""
    if sample.turn is None:
        return {}
    calls = {"tool_calls": sample.turn["tool_calls"]} if "tool_calls" in sample.turn else {}
    return {"reasoning_content": sample.turn.get("reasoning_content", ""), **calls}
