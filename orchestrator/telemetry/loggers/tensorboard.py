"""TensorBoard's event files, in the run's folder."""

from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.loggers.logger import Logger


class TensorBoard(Logger):
    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._open: Callable[[int], Any] = lambda step: SummaryWriter(
            str(folder.path / "tensorboard"), purge_step=step
        )
        self._writer: Any = None

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._writer = self._writer or self._open(step)
        for key, value in numbers.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def rewind(self, step: int) -> None:
        """A new writer hides all that was logged from its first step on."""
        self.close()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None
