"""Copying a run's metrics to the tools that `run.loggers` names."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.loggers.logger import Logger
from orchestrator.telemetry.loggers.mlflow import MLflow
from orchestrator.telemetry.loggers.prometheus import Prometheus
from orchestrator.telemetry.loggers.tensorboard import TensorBoard
from orchestrator.telemetry.loggers.wandb import WandB

Warn = Callable[[str, str], None]

_LOGGERS: dict[str, type[Logger]] = {
    "mlflow": MLflow,
    "prometheus": Prometheus,
    "tensorboard": TensorBoard,
    "wandb": WandB,
}
_EXTRAS = ("mlflow", "tensorboard", "wandb")


def not_installed(names: Sequence[str]) -> list[str]:
    return [
        f"run.loggers: {name} is not installed. Run: pip install 'parley-rlhf[{name}]'"
        for name in names
        if name in _EXTRAS and not find_spec(name)
    ]


class Loggers:
    """The open loggers. One that fails is given up, since `metrics.jsonl` holds the same."""

    def __init__(
        self, names: Sequence[str], folder: RunFolder, config: Mapping[str, Any], warn: Warn
    ) -> None:
        self._loggers: dict[str, Logger] = {}
        self._warn = warn
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for name in dict.fromkeys(names):
                self._loggers[name] = _LOGGERS[name](folder, config)
            on_failure.pop_all()

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._tell(lambda logger: logger.log(step, numbers))

    def saved(self, step: int) -> None:
        self._tell(lambda logger: logger.saved(step))

    def rewind(self, step: int) -> None:
        self._tell(lambda logger: logger.rewind(step))

    def close(self) -> None:
        self._tell(lambda logger: logger.close())
        self._loggers.clear()

    def _tell(self, news: Callable[[Logger], None]) -> None:
        for name, logger in list(self._loggers.items()):
            try:
                news(logger)
            except Exception as error:
                del self._loggers[name]
                reason = logger.explain(error)
                self._warn(
                    name, f"the {name} logger failed, and the run goes on without it: {reason}"
                )
