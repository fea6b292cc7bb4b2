"""Copy a run's metrics to TensorBoard and to Weights & Biases."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from actors.errors import InputError

Warn = Callable[[str, str], None]


class _Logger(Protocol):
    def log(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def rewind(self) -> None:
        """Steps that were logged are about to be run again."""

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._open: Callable[[int], Any] = lambda step: SummaryWriter(
            str(folder / "tensorboard"), purge_step=step
        )
        self._writer: Any = None

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._writer = self._writer or self._open(step)
        for key, value in numbers.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def rewind(self) -> None:
        """A new writer hides all that was logged from its first step on."""
        self.close()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None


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
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({**numbers, "step": step})

    def rewind(self) -> None:
        """W&B drops a row whose own step goes back, which is why ours is a metric."""

    def close(self) -> None:
        self._run.finish()


_LOGGERS: dict[str, Callable[[Path, Mapping[str, Any]], _Logger]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
}


class Loggers:
    """The open loggers. One that fails is given up, since `metrics.jsonl` holds the same."""

    def __init__(self, loggers: dict[str, _Logger], warn: Warn) -> None:
        self._loggers = loggers
        self._warn = warn

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        """May be called more than once for a step."""
        for name, logger in list(self._loggers.items()):
            with self._tolerating(name):
                logger.log(step, numbers)

    def rewind(self) -> None:
        for name, logger in list(self._loggers.items()):
            with self._tolerating(name):
                logger.rewind()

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
            self._warn(name, f"the {name} logger failed, and the run goes on without it: {error}")


def open_loggers(
    names: Sequence[str], folder: Path, config: Mapping[str, Any], warn: Warn
) -> Loggers:
    """Open the named loggers in a run's folder. `config` must hold no secrets."""
    opened = {}
    for name in dict.fromkeys(names):
        try:
            opened[name] = _LOGGERS[name](folder, config)
        except ImportError as error:
            Loggers(opened, warn).close()
            raise InputError(
                f"The {name} logger is not installed. Run: pip install {name}"
            ) from error
    return Loggers(opened, warn)
