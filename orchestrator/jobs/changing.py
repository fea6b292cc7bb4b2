"""Changing the settings of a run through its folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from actors.errors import InputError
from orchestrator.cluster import inbox


@dataclass(frozen=True)
class Changed:
    step: int
    """The last one with the old settings."""
    changed: Sequence[str]
    """Such as `policy.lr: 1e-06 -> 5e-07`. Empty if the run had those values already."""
    warnings: Sequence[str]


def change_run(folder: Path, overrides: Sequence[str]) -> Changed:
    """As `Client.set`, for whoever may write to the folder."""
    from orchestrator.config.change import Change

    answer = inbox.send(folder, Change.of(overrides).encode())
    if error := answer.get("error"):
        raise InputError(f"{folder} was not changed: {error}")
    return Changed(**answer)
