"""One run in Weights & Biases, however often it is resumed."""

import os
import uuid
from collections.abc import Mapping
from typing import Any

from actors.errors import InputError
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.loggers.logger import Logger


class WandB(Logger):
    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        from wandb import Error, Settings, init

        id_file = folder.path / "wandb" / "run-id"
        if not id_file.exists():
            id_file.parent.mkdir(parents=True, exist_ok=True)
            id_file.write_text(uuid.uuid4().hex)
        try:
            self._run = init(
                id=id_file.read_text().strip(),
                resume="allow",
                dir=folder.path,
                project=os.environ.get("WANDB_PROJECT", "parley"),
                name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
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
        # W&B drops a row whose own step goes back, which is why ours is a metric.
        self._run.log({**numbers, "step": step})

    def close(self) -> None:
        self._run.finish()
