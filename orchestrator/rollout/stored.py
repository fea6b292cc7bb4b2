"""A sampled trajectory as a checkpoint holds it. docs/checkpoints.md describes the format."""

import base64
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import starmap
from typing import Any

import numpy as np

from actors.types.score import Score
from actors.types.trajectory import Dropped, Key, Trajectory
from actors.types.transcript import Cue, Row, Transcript
from orchestrator.config.schema import ENVIRONMENT

_ID_FIELDS = ("ends", "prompt_ids", "action_ids")
_BYTE_FIELDS = ("response", "tail")


def to_json(trajectory: Trajectory) -> dict[str, Any]:
    transcript = trajectory.transcript
    earlier = [_turn_to_json(turn) for turn in transcript.earlier]
    return {
        "row": asdict(transcript.row),
        **_turn_to_json(transcript),
        **({"earlier": earlier} if earlier else {}),
        "fingerprint": transcript.fingerprint,
        "logprobs": trajectory.logprobs.tolist(),
        "version": trajectory.version if len(trajectory.versions) else 0,
        "counts": dict(trajectory.counts.get("policy", {})),
        **({"episode": _episode_to_json(trajectory)} if "environment" in trajectory.counts else {}),
    }


def from_json(key: Key, stored: Mapping[str, Any]) -> Trajectory:
    row, fingerprint = Row(**stored["row"]), stored["fingerprint"]
    turns = (*stored.get("earlier", ()), stored)
    *earlier, last = (_turn_from_json(row, fingerprint, turn) for turn in turns)
    transcript = replace(last, earlier=tuple(earlier))
    logprobs = np.array(stored["logprobs"], np.float32)
    versions = np.full(len(logprobs), stored["version"], np.int32)
    trajectory = Trajectory(key, transcript, logprobs, versions, {"policy": stored["counts"]})
    return _with_episode(trajectory, stored["episode"]) if "episode" in stored else trajectory


def _episode_to_json(episode: Trajectory) -> dict[str, Any]:
    score = episode.scores[ENVIRONMENT]
    return {
        "reward": score.value,
        "error": score.error,
        "turn_rewards": episode.turn_rewards,
        "counts": episode.counts["environment"],
        "dropped": episode.dropped,
    }


def _with_episode(trajectory: Trajectory, stored: Mapping[str, Any]) -> Trajectory:
    return replace(
        trajectory,
        scores={ENVIRONMENT: Score(stored["reward"], stored["error"])},
        turn_rewards=tuple(stored["turn_rewards"]),
        counts={**trajectory.counts, "environment": stored["counts"]},
        dropped=tuple(starmap(Dropped, stored["dropped"])),
    )


def _turn_to_json(turn: Transcript) -> dict[str, Any]:
    return {
        "turn": turn.turn,
        **{name: base64.b64encode(getattr(turn, name)).decode() for name in _BYTE_FIELDS},
        **{name: getattr(turn, name).tolist() for name in _ID_FIELDS},
        "finish": turn.finish,
        **({"cue": asdict(turn.cue)} if turn.cue else {}),
    }


def _turn_from_json(row: Row, fingerprint: str, stored: Mapping[str, Any]) -> Transcript:
    fields: dict[str, Any] = {name: base64.b64decode(stored[name]) for name in _BYTE_FIELDS}
    fields |= {name: np.array(stored[name], np.int32) for name in _ID_FIELDS}
    fields["turn"] = stored.get("turn")  # Older checkpoints have none.
    fields["cue"] = Cue(**stored["cue"]) if "cue" in stored else None
    return Transcript(row, finish=stored["finish"], fingerprint=fingerprint, **fields)
