"""Copy a run's metrics to TensorBoard and to Weights & Biases."""

import logging
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from actors.errors import InputError

log = logging.getLogger(__name__)


class _Logger(Protocol):
    def log(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._open: Callable[[int], Any] = lambda step: SummaryWriter(
            str(folder / "tensorboard"), purge_step=step
        )
        self._writer: Any = None
        self._step = 0

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        # Steps after the last checkpoint are run again. A new writer hides their first attempt.
        if self._writer is None or step < self._step:
            self.close()
            self._writer = self._open(step)
        self._step = step
        for key, value in numbers.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class _WandB:
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        from wandb import Error, Settings, init

        id_file = folder / "wandb" / "run-id"
        if not id_file.exists():
            id_file.parent.mkdir(parents=True, exist_ok=True)
            id_file.write_text(uuid.uuid4().hex)
        try:
            self._run = init(
                id=id_file.read_text().strip(),
                resume="allow",
                dir=folder,
                project=os.environ.get("WANDB_PROJECT", "parley"),
                name=os.environ.get("WANDB_NAME", folder.resolve().name),
                config=dict(config),
                # The command line and the terminal may show secrets that the config does not.
                settings=Settings(console="off", x_disable_meta=True, quiet=True),
            )
        except Error as error:
            raise InputError(
                f"The wandb logger did not start: {error}\n"
                "Set WANDB_API_KEY, or WANDB_MODE=offline to keep the run on disk"
            ) from error
        # W&B drops a row whose own step goes back, as ours does after a recovery.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({**numbers, "step": step})

    def close(self) -> None:
        self._run.finish()


_LOGGERS: dict[str, Callable[[Path, Mapping[str, Any]], _Logger]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
}


class Loggers:
    """The open loggers. One that fails is given up, since `metrics.jsonl` holds the same."""

    def __init__(self, loggers: dict[str, _Logger]) -> None:
        self._loggers = loggers

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """May be called more than once for a step. Anything but a finite number is left out."""
        numbers = {
            key: value
            for key, value in metrics.items()
            if key != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for name, logger in list(self._loggers.items()):
            with self._tolerating(name):
                logger.log(step, numbers)

    def close(self) -> None:
        while self._loggers:
            name, logger = self._loggers.popitem()
            with self._tolerating(name):
                logger.close()

    @contextmanager
    def _tolerating(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._loggers.pop(name, None)
            log.warning("The %s logger failed, and the run goes on without it: %s", name, error)


def open_loggers(names: Sequence[str], folder: Path, config: Mapping[str, Any]) -> Loggers:
    """Open the named loggers in a run's folder. `config` must hold no secrets."""
    if unknown := [name for name in names if name not in _LOGGERS]:
        raise InputError(f"There is no logger {unknown[0]!r}. Choose from {', '.join(_LOGGERS)}")
    opened = {}
    for name in dict.fromkeys(names):
        try:
            opened[name] = _LOGGERS[name](folder, config)
        except ImportError as error:
            Loggers(opened).close()
            raise InputError(
                f"The {name} logger is not installed. Run: pip install {name}"
            ) from error
    return Loggers(opened)
