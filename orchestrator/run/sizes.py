"""Role sizes that `parley scale` set, which outlast the job."""

import json
from collections.abc import Mapping
from dataclasses import replace

from pydantic import PositiveInt
from typing_extensions import TypedDict

from orchestrator.config.schema import JobConfig
from orchestrator.telemetry.folder import RunFolder


class _Scaled(TypedDict):
    configured: int
    workers: PositiveInt


def remember(folder: RunFolder, config: JobConfig, sizes: Mapping[str, int]) -> None:
    scaled = {
        name: {"configured": role.workers, "workers": sizes[name]}
        for name, role in config.roles().items()
        if sizes[name] != role.workers
    }
    folder.write("scale.json", json.dumps(scaled, indent=1) + "\n")


def recall(folder: RunFolder, config: JobConfig) -> dict[str, int]:
    """Each role's size. Where the config has changed since the scaling, the config wins."""
    if config.run.in_process:
        return dict.fromkeys(config.roles(), 1)
    roles = config.roles()
    sizes = {name: role.workers for name, role in roles.items()}
    for name, scaled in folder.read("scale.json", {}, dict[str, _Scaled]).items():
        if sizes.get(name) == scaled["configured"]:
            refused = any(replace(roles[name], workers=scaled["workers"]).problems())
            sizes[name] = scaled["configured" if refused else "workers"]
    return sizes
