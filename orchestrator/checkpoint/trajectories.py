"""Sampled trajectories as a safetensors file. docs/checkpoints.md describes the format."""

import base64
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import starmap
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from actors.types.score import Score
from actors.types.trajectory import Dropped, Key, Trajectory
from actors.types.transcript import Cue, Row, Transcript
from orchestrator.config.schema import ENVIRONMENT

_ID_FIELDS = ("ends", "prompt_ids", "action_ids")
_BYTE_FIELDS = ("response", "tail")

_Put = Callable[[str, NDArray[Any]], int]
"""Keeps a field's array, and gives what the record says in its place."""
_Take = Callable[[str, Any], NDArray[Any]]
"""The reverse, in the same order."""


def encode(batch: Sequence[Trajectory]) -> bytes:
    """One tensor for each field, with the samples end to end. `records` is JSON of all else."""
    columns = defaultdict(list)

    def put(name: str, array: NDArray[Any]) -> int:
        columns[name].append(array)
        return len(array)

    records = json.dumps([_record(each, put) for each in batch]).encode()
    tensors = {name: np.concatenate(arrays) for name, arrays in columns.items()}
    return safetensors.numpy.save(tensors | {"records": np.frombuffer(records, np.uint8)})


def decode(content: bytes) -> list[Trajectory]:
    tensors, taken = safetensors.numpy.load(content), Counter[str]()

    def take(name: str, length: int) -> NDArray[Any]:
        taken[name] += length
        return tensors[name][taken[name] - length : taken[name]]

    records = json.loads(tensors["records"].tobytes())
    return [_trajectory(Key(*record["key"]), record, take) for record in records]


def from_format_1(groups: Sequence[Sequence[Mapping[str, Any]]], step: int) -> Iterator[Trajectory]:
    """Its records hold the arrays themselves, as lists or in base64, and no keys."""

    def take(name: str, stored: Any) -> NDArray[Any]:
        if name in _BYTE_FIELDS:
            return np.frombuffer(base64.b64decode(stored), np.uint8)
        return np.array(stored, np.int32 if name in _ID_FIELDS else np.float32)

    for group, records in enumerate(groups):
        for sample, record in enumerate(records):
            yield _trajectory(Key(step, group, sample), record, take)


def _record(trajectory: Trajectory, put: _Put) -> dict[str, Any]:
    transcript = trajectory.transcript
    earlier = [_turn_record(turn, put) for turn in transcript.earlier]
    return {
        "key": trajectory.key,
        "row": asdict(transcript.row),
        **_turn_record(transcript, put),
        **({"earlier": earlier} if earlier else {}),
        "fingerprint": transcript.fingerprint,
        "logprobs": put("logprobs", trajectory.logprobs),
        "version": int(trajectory.versions.min()) if len(trajectory.versions) else 0,
        "counts": dict(trajectory.counts.get("policy", {})),
        **({"episode": _episode_record(trajectory)} if "environment" in trajectory.counts else {}),
    }


def _trajectory(key: Key, record: Mapping[str, Any], take: _Take) -> Trajectory:
    row, fingerprint = Row(**record["row"]), record["fingerprint"]
    turns = (*record.get("earlier", ()), record)
    *earlier, last = (_turn(row, fingerprint, turn, take) for turn in turns)
    transcript = replace(last, earlier=tuple(earlier))
    logprobs = take("logprobs", record["logprobs"])
    versions = np.full(len(logprobs), record["version"], np.int32)
    trajectory = Trajectory(key, transcript, logprobs, versions, {"policy": record["counts"]})
    return _with_episode(trajectory, record["episode"]) if "episode" in record else trajectory


def _episode_record(episode: Trajectory) -> dict[str, Any]:
    score = episode.scores[ENVIRONMENT]
    return {
        "reward": score.value,
        "error": score.error,
        "turn_rewards": episode.turn_rewards,
        "counts": episode.counts["environment"],
        "dropped": episode.dropped,
    }


def _with_episode(trajectory: Trajectory, record: Mapping[str, Any]) -> Trajectory:
    return replace(
        trajectory,
        scores={ENVIRONMENT: Score(record["reward"], record["error"])},
        turn_rewards=tuple(record["turn_rewards"]),
        counts={**trajectory.counts, "environment": record["counts"]},
        dropped=tuple(starmap(Dropped, record["dropped"])),
    )


def _turn_record(turn: Transcript, put: _Put) -> dict[str, Any]:
    return {
        "turn": turn.turn,
        **{name: put(name, np.frombuffer(getattr(turn, name), np.uint8)) for name in _BYTE_FIELDS},
        **{name: put(name, getattr(turn, name).astype(np.int32)) for name in _ID_FIELDS},
        "finish": turn.finish,
        **({"cue": asdict(turn.cue)} if turn.cue else {}),
    }


def _turn(row: Row, fingerprint: str, record: Mapping[str, Any], take: _Take) -> Transcript:
    fields: dict[str, Any] = {name: take(name, record[name]).tobytes() for name in _BYTE_FIELDS}
    fields |= {name: take(name, record[name]) for name in _ID_FIELDS}
    fields["turn"] = record.get("turn")  # Older checkpoints have none.
    fields["cue"] = Cue(**record["cue"]) if "cue" in record else None
    return Transcript(row, finish=record["finish"], fingerprint=fingerprint, **fields)
