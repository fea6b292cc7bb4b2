"""The server's side of the two reward protocols: requests to transcripts, outcomes to replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from actors.bridge.messages import BadMessage, as_reply, read_message, read_tools
from actors.rewards.queries import QueryReader
from actors.types.transcript import Finish, Prompt, Row, Transcript
from orchestrator.rewarding.local import ScoredSample

MAX_SAMPLES = 4096


class Refusal(Exception):
    """Answer with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Protocol:
    read: Callable[[dict[str, Any]], list[Transcript]]
    write: Callable[[dict[str, Any], Sequence[ScoredSample]], dict[str, Any]]
    """Takes the request's body too."""


def _read_parley(body: dict[str, Any]) -> list[Transcript]:
    transcripts = []
    for i, sample in enumerate(_samples(body, "samples")):
        name = f"samples[{i}]"
        if not isinstance(sample, dict):
            raise Refusal(400, f"{name} must be an object with a prompt and a response")
        columns, finish = sample.get("columns", {}), sample.get("finish", "eos")
        if not isinstance(columns, dict):
            raise Refusal(400, f"{name}.columns must be an object")
        if finish not in get_args(Finish):
            raise Refusal(400, f"{name}.finish must be one of {', '.join(get_args(Finish))}")
        parts = {key: sample.get(key) for key in ("reasoning_content", "tool_calls")}
        try:
            tools = read_tools(sample.get("tools") or [], f"{name}.tools")
            row = Row(_prompt(sample.get("prompt"), f"{name}.prompt"), columns, name, tools)
            text = _text(sample.get("response"), f"{name}.response")
            reply = as_reply(read_message({"role": "assistant", "content": text, **parts}, name))
        except BadMessage as problem:
            raise Refusal(400, str(problem)) from None
        transcripts.append(Transcript.of(row, reply, finish))
    return transcripts


def _write_parley(body: dict[str, Any], outcomes: Sequence[ScoredSample]) -> dict[str, Any]:
    ids = (sample.get("id", i) for i, sample in enumerate(body["samples"]))
    return {"scores": [{"id": i, **each.as_json()} for i, each in zip(ids, outcomes, strict=True)]}


def _read_openrlhf(reader: QueryReader, body: dict[str, Any]) -> list[Transcript]:
    queries = _samples(body, "query")
    prompts = body.get("prompts") or [""] * len(queries)
    labels = body.get("labels") or [None] * len(queries)
    for key, values in (("prompts", prompts), ("labels", labels)):
        if not isinstance(values, list) or len(values) != len(queries):
            raise Refusal(400, f"{key} must be a list as long as query, which has {len(queries)}")
    transcripts = []
    for i, (query, prompt, label) in enumerate(zip(queries, prompts, labels, strict=True)):
        query, prompt = _text(query, f"query[{i}]"), _text(prompt, f"prompts[{i}]")
        # Not startswith: a query that was decoded from ids may open with BOS or padding.
        if (start := query.find(prompt)) < 0:
            raise Refusal(400, f"query[{i}] does not hold prompts[{i}], so its response is unknown")
        columns = {} if label is None else {"label": label}
        row = Row(reader.prompt(prompt), columns, f"query[{i}]", given_text=prompt)
        transcripts.append(Transcript.of(row, reader.answer(query[start + len(prompt) :])))
    return transcripts


def _write_openrlhf(body: dict[str, Any], outcomes: Sequence[ScoredSample]) -> dict[str, Any]:
    for i, outcome in enumerate(outcomes):
        if outcome.reward is None:  # This protocol has no way to leave one sample out.
            raise Refusal(422, f"query[{i}] has no reward: {outcome.error}")
    rewards = [outcome.reward for outcome in outcomes]
    return {"rewards": rewards, "scores": rewards, "extra_logs": {}}


def _samples(body: dict[str, Any], key: str) -> list[Any]:
    samples = body.get(key)
    if not isinstance(samples, list):
        raise Refusal(400, f"the body needs a list under {key!r}")
    if len(samples) > MAX_SAMPLES:
        raise Refusal(413, f"{len(samples)} samples are over the limit of {MAX_SAMPLES} a request")
    return samples


def _text(found: Any, name: str) -> str:
    if not isinstance(found, str):
        raise Refusal(400, f"{name} must be a string")
    return found.encode(errors="replace").decode()  # JSON can spell half a surrogate pair.


def _prompt(found: Any, name: str) -> Prompt:
    if isinstance(found, str):
        return _text(found, name)
    if not (found and isinstance(found, list) and all(isinstance(turn, dict) for turn in found)):
        raise Refusal(400, f"{name} must be a string, or a list of objects with role and content")
    turns = (read_message(turn, f"{name}[{i}]") for i, turn in enumerate(found))
    return [turn | {"content": _text(turn["content"], name)} for turn in turns]


def routes(reader: QueryReader) -> dict[str, Protocol]:
    return {
        "/score": Protocol(_read_parley, _write_parley),
        "/get_reward": Protocol(partial(_read_openrlhf, reader), _write_openrlhf),
    }
