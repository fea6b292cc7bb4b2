"""Choose samples of a run's first and last step, to show side by side."""

import os
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from actors.bridge.messages import as_text
from actors.types.transcript import Message
from orchestrator.telemetry.records import Line, Stepped, parse
from orchestrator.telemetry.report.runs import is_number
from orchestrator.telemetry.terminal import console, warn
from orchestrator.telemetry.text import shorten

_SHOWN = 6
_READ_BYTES = 8 << 20
_PROMPT_CHARACTERS = 600
_RESPONSE_CHARACTERS = 3000


class _Call(TypedDict):
    function: Any


class _Message(TypedDict):
    role: str
    content: str
    tool_calls: NotRequired[list[_Call]]


class _Logged(Stepped, total=False):
    prompt: str | list[_Message] | None
    response: str | None
    messages: list[_Message] | None
    rewards: dict[str, Any] | None


_LOGGED = TypeAdapter(_Logged)


@dataclass(frozen=True)
class LoggedSample:
    step: int
    prompt: str
    response: str
    reward: float | None
    rewards: dict[str, Any]


def compare_samples(folder: Path) -> list[tuple[LoggedSample, LoggedSample | None]]:
    """(early, late) rows: for the same prompts if the steps have enough in common, or by rank."""
    early, late = _first_and_last_step(folder / "samples.jsonl")
    late_by_prompt = {sample.prompt: sample for sample in late}
    shared = {sample.prompt: sample for sample in early if sample.prompt in late_by_prompt}
    if shared and len(shared) >= min(_SHOWN, len(early)):
        return [(sample, late_by_prompt[sample.prompt]) for sample in _spread([*shared.values()])]
    early = _spread(early)
    return list(zip_longest(early, _spread(late)[: len(early)]))


def _first_and_last_step(path: Path) -> tuple[list[LoggedSample], list[LoggedSample]]:
    """Only the two ends are read, because a long run's file holds gigabytes."""
    if not path.is_file():
        return [], []
    with path.open("rb") as file:
        first = [parse(text, _LOGGED) for text in file.readlines(_READ_BYTES)]
        if file.seek(max(file.seek(0, os.SEEK_END) - _READ_BYTES, 0)):
            file.readline()
        last = [parse(text, _LOGGED) for text in file]
    if None in first + last:
        warn(console(stderr=True), f"{path} has damaged lines, which are passed over")
    head, tail = (list(filter(None, lines)) for lines in (first, last))
    early = [_sample(line) for line in head if line["step"] == head[0]["step"]]
    late = [_sample(line) for line in tail if line["step"] == tail[-1]["step"]]
    return early, late if early and late and late[0].step != early[0].step else []


def _spread(samples: list[LoggedSample]) -> list[LoggedSample]:
    """Evenly from the best to the worst, so that the choice flatters neither step."""
    ranked = sorted(samples, key=lambda sample: (sample.reward is None, -(sample.reward or 0)))
    if len(ranked) <= _SHOWN:
        return ranked
    return [ranked[round(n * (len(ranked) - 1) / (_SHOWN - 1))] for n in range(_SHOWN)]


def _sample(line: Line) -> LoggedSample:
    prompt, response = line.get("prompt") or "", line.get("response") or ""
    if messages := line.get("messages"):
        first = next((n for n, each in enumerate(messages) if each["role"] == "assistant"), 0)
        prompt, response = messages[:first], _dialogue(messages[first:])
    if isinstance(prompt, list):
        prompt = _dialogue(prompt)
    return LoggedSample(
        step=line["step"],
        prompt=shorten(prompt, _PROMPT_CHARACTERS),
        response=shorten(response, _RESPONSE_CHARACTERS),
        reward=line["reward"] if is_number(line.get("reward")) else None,
        rewards=line.get("rewards") or {},
    )


def _dialogue(messages: list[Message]) -> str:
    return "\n".join(f"{message['role']}: {as_text(message)}" for message in messages)
