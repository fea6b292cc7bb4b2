"""A sampled trajectory as a checkpoint holds it. docs/checkpoints.md describes the format."""

import base64
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from actors.types.trajectory import Key, Trajectory
from actors.types.transcript import Row, Transcript

_ID_FIELDS = ("ends", "prompt_ids", "action_ids")
_BYTE_FIELDS = ("response", "tail")


def to_json(trajectory: Trajectory) -> dict[str, Any]:
    transcript = trajectory.transcript
    return {
        "row": asdict(transcript.row),
        "turn": transcript.turn,
        **{name: base64.b64encode(getattr(transcript, name)).decode() for name in _BYTE_FIELDS},
        **{name: getattr(transcript, name).tolist() for name in _ID_FIELDS},
        "finish": transcript.finish,
        "fingerprint": transcript.fingerprint,
        "logprobs": trajectory.logprobs.tolist(),
        "version": trajectory.version,
        "counts": dict(trajectory.counts["policy"]),
    }


def from_json(key: Key, stored: Mapping[str, Any]) -> Trajectory:
    fields: dict[str, Any] = {name: base64.b64decode(stored[name]) for name in _BYTE_FIELDS}
    fields |= {name: np.array(stored[name], np.int32) for name in _ID_FIELDS}
    fields["turn"] = stored.get("turn")  # Older checkpoints have none.
    transcript = Transcript(
        Row(**stored["row"]), finish=stored["finish"], fingerprint=stored["fingerprint"], **fields
    )
    logprobs = np.array(stored["logprobs"], np.float32)
    versions = np.full(len(logprobs), stored["version"], np.int32)
    return Trajectory(key, transcript, logprobs, versions, {"policy": stored["counts"]})
