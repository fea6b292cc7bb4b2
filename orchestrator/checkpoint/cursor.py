"""The place in the data of a checkpoint that records none: its step, times a step's rows."""

import json
from collections.abc import Mapping
from typing import Any

import yaml

from actors.errors import Damaged
from orchestrator.checkpoint.store import Checkpoint
from orchestrator.telemetry.folder import RunFolder

_KEPT = ".rows-per-step"


def keep_rows_per_step(
    checkpoint: Checkpoint, folder: RunFolder, config: Mapping[str, Any]
) -> None:
    """Call it before the run's config.yaml gives way to `config`, which may have another number."""
    if "cursor" not in checkpoint.state and folder.read(_KEPT, None) is None:
        path = folder.path / "config.yaml"
        try:
            data = (yaml.safe_load(path.read_bytes()) if path.exists() else config)["data"]
            rows = int(data.get("prompts_per_step") or data["batch_size"])
        except Exception:  # Anything, in a file that may hold anything.
            raise Damaged(f"{path} is damaged. Restore it from a copy, or remove it.") from None
        folder.write(_KEPT, json.dumps(rows))


def state_with_cursor(checkpoint: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    return {"cursor": checkpoint.step * folder.read(_KEPT, 0, int)} | checkpoint.state
