"""What a run tells a logger."""

from collections.abc import Mapping
from typing import Any

from orchestrator.telemetry.folder import RunFolder


class Logger:
    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        """`config` holds no secrets."""

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        """Called once for a step's metrics, and once for its evaluation."""

    def saved(self, step: int) -> None:
        """The newest checkpoint is of this step, so no rollback undoes it."""

    def rewind(self, step: int) -> None:
        """The steps after this one are about to be run, perhaps for the second time."""

    def close(self) -> None:
        """The run has ended, stopped or failed."""

    def explain(self, error: Exception) -> str:
        """Its text, fit for a log."""
        return str(error)
