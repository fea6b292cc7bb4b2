"""One run in MLflow, however often it is resumed.

MLflow cannot take a metric back, so a step's metrics wait until a checkpoint holds that step.
They are then read from the run's folder, which also makes up for a kill or an outage.
"""

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from actors.errors import InputError
from orchestrator.telemetry.folder import EXPORTED, MLFLOW_RUN, RunFolder
from orchestrator.telemetry.loggers.logger import Logger

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # It may hold a password.
    # With MLflow's own, a server that is down would hold training up for many minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_LIVE = ("reward/mean", "kl", "teacher_kl", "loss", "accuracy")
"""These are also sent at once, under `live/`."""
_SENT = {"metrics.jsonl": "parley.metrics_until", "evals.jsonl": "parley.evals_until"}
"""The tags that hold the last step of each file that MLflow has."""


class MLflow(Logger):
    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        os.environ.update(_DEFAULTS | dict(os.environ))
        from mlflow import MlflowClient

        self._folder, self._settings = folder, dict(_flat(config))
        self._saved: int | None = None
        try:
            self._client = MlflowClient()
            self._continue(self._earlier_run() or self._new_run())
        except Exception as error:  # Its stores' errors share no base class.
            raise InputError(
                f"run.loggers: mlflow did not start: {self.explain(error)}\n"
                "Set MLFLOW_TRACKING_URI to a server that is up, or to sqlite:///FILE"
            ) from None

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        if live := {f"live/{key}": numbers[key] for key in _LIVE if key in numbers}:
            self._send(step, live, {})

    def saved(self, step: int) -> None:
        if step == self._saved:
            return
        for name, tag in _SENT.items():
            for record in self._folder.records(name):
                if self._sent[tag] < (at := record.pop("step")) <= step:
                    self._send(at, record, {tag: str(at)})
                    self._sent[tag] = at
        self._saved = step

    def rewind(self, step: int) -> None:
        """If checkpoints were lost, the run in MLflow holds steps that are no longer this one's."""
        self._saved = None
        if step < max(self._sent.values()):
            run = self._new_run()
            self._client.set_tag(self._id, "parley.replaced_by", run.info.run_id)
            self._client.set_terminated(self._id, "KILLED")
            self._continue(run)

    def close(self) -> None:
        if isinstance(sys.exception(), Exception):
            status = "FAILED"
        else:
            finished = self._saved and self._folder.read(EXPORTED, None) == self._saved
            status = "FINISHED" if finished else "KILLED"
        self._client.set_terminated(self._id, status)

    def explain(self, error: Exception) -> str:
        """Without the user and the password of a URL."""
        return re.sub(r"(?<=://)[^/\s]*@", "", str(error))

    def _earlier_run(self) -> Any:
        """None if this store does not have it, or it was deleted."""
        from mlflow.exceptions import MlflowException

        if (run_id := self._folder.read(MLFLOW_RUN, None)) is None:
            return None
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "parley")
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        run = self._client.create_run(experiment, run_name=self._folder.path.resolve().name)
        self._folder.write(MLFLOW_RUN, f'"{run.info.run_id}"')
        return run

    def _continue(self, run: Any) -> None:
        """A parameter is for good, so the present value of a changed setting is a tag."""
        from mlflow.entities import Param, RunTag

        self._id, first, tags = run.info.run_id, run.data.params, run.data.tags
        self._sent = {tag: int(tags.get(tag, -1)) for tag in _SENT.values()}
        settings = self._settings.items()
        self._client.update_run(self._id, "RUNNING")
        self._client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in settings if key not in first],
            tags=[
                RunTag(f"changed.{key}", value)
                for key, value in settings
                if first.get(key, value) != value or f"changed.{key}" in tags
            ],
        )

    def _send(self, step: int, numbers: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        from mlflow.entities import Metric, RunTag

        now = time.time_ns() // 10**6
        metrics = [Metric(_name(k), v, now, step) for k, v in numbers.items() if v is not None]
        self._client.log_batch(self._id, metrics, tags=[RunTag(*each) for each in tags.items()])


def _flat(settings: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{within}{key}.")
        else:
            yield _name(f"{within}{key}"), str(value)[:6000]


def _name(key: str) -> str:
    """MLflow takes only a tidy path. Other characters are spelled out, so `C++` is not `C#`."""
    spelled = re.sub(r"[^\w./: -]", lambda found: f"_{ord(found[0]):x}", key.replace("@", "_at_"))
    return "/".join(part if part.strip(".") else f"_{part}" for part in spelled.split("/"))[:240]
