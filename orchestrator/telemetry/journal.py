"""Everything that a run tells: to its folder, to the terminal and to the loggers."""

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

from orchestrator.config import bundles
from orchestrator.config.loader import dump, plain
from orchestrator.config.schema import JobConfig
from orchestrator.telemetry import eval_figures, terminal
from orchestrator.telemetry.folder import EVAL_SAMPLES, RunFolder
from orchestrator.telemetry.health import Health
from orchestrator.telemetry.inspection import store
from orchestrator.telemetry.inspection.record import Inspected
from orchestrator.telemetry.loggers import Loggers
from orchestrator.telemetry.timeline import Timeline


class Journal:
    def __init__(self, folder: RunFolder, config: JobConfig) -> None:
        self.folder = folder
        self.logs = folder.path / "logs"
        self.timeline = Timeline(folder.path / "trace.json")
        self.step = 0
        """The last one that is finished."""
        self._config = config
        self._console = terminal.console()
        self._bar = terminal.StepBar(self._console, config.run.steps, not config.run.in_process)
        self.pace = self._bar.pace
        self._health = Health(plain(config))
        self._workers: dict[str, list[dict[str, Any]]] = {}
        self._said: set[str] = set()
        self._kept_files: dict[str, str] = {}
        self._evaluation: str | None = None
        """A line that waits for that of its step."""
        self._loggers = Loggers(config.run.loggers, folder, plain(config), self.warn)

    @contextmanager
    def opened(self, takes_steps: bool = True) -> Iterator[None]:
        self._write_config()
        handler = logging.FileHandler(self.logs / "driver.log")
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
        logging.root.addHandler(handler)
        logging.captureWarnings(True)
        try:
            with closing(self._loggers), self._bar.shown() if takes_steps else nullcontext():
                yield
        finally:
            logging.captureWarnings(False)
            logging.root.removeHandler(handler)
            self.folder.write("workers.json", "[]\n")

    def reconfigure(self, config: JobConfig) -> None:
        self._config = config
        self._write_config()
        self._bar.extend(config.run.steps)
        self._review_health()

    def _write_config(self) -> None:
        config = bundles.lasting(self._config, self.folder.path, self._kept_files)
        self.folder.write("config.yaml", dump(config))

    def _review_health(self) -> None:
        self._health = Health(plain(self._config))
        for record in self.folder.records("metrics.jsonl"):
            self._health.observe(record)

    def say(self, text: str) -> None:
        terminal.say(self._console, text)

    def note(self, text: str) -> None:
        """Said once, however often a role restarts."""
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def warn(self, kind: str, text: str) -> None:
        """Once for each kind. It is also kept, for the report."""
        if kind not in self._said:
            self._said.add(kind)
            self.folder.append("warnings.jsonl", [{"step": self.step, "message": text}])
            self.show_warning(text)

    def show_warning(self, text: str) -> None:
        """In the terminal only."""
        terminal.warn(self._console, text)

    def event(
        self,
        kind: str,
        role: str | None,
        message: str,
        began: float,
        steps_lost: int = 0,
        step: int | None = None,
    ) -> None:
        """A recovery, resize, change or resume that started at the monotonic time `began`."""
        seconds = round(time.monotonic() - began, 2)
        record = {"step": step or self.step, "kind": kind, "role": role, "message": message}
        self.folder.append(
            "events.jsonl", [record | {"seconds": seconds, "steps_lost": steps_lost}]
        )
        terminal.say(self._console, f"{kind}: {message} ({seconds:.1f} s)", "cyan")

    def workers_changed(self, role: str, processes: Sequence[Any]) -> None:
        if not processes:
            self.timeline.forget(role)
        self._workers[role] = [
            {"role": role, "rank": rank, "node": process.host, "pid": process.pid}
            for rank, process in enumerate(processes)
        ]
        everyone = [worker for workers in self._workers.values() for worker in workers]
        self.folder.write("workers.json", json.dumps(everyone, indent=1) + "\n")

    def saved(self, step: int | None) -> None:
        """`step` is that of the newest checkpoint, if there is one."""
        if step:
            self._loggers.saved(step)

    def rewind(self, step: int | None) -> None:
        """Back to the end of `step`, or with None to before the first evaluation."""
        self.step, self._evaluation = step or 0, None
        for damage in self.folder.rewind(-1 if step is None else step):
            self.warn(damage, damage)
        self._review_health()
        self.timeline.drain()
        self._loggers.rewind(self.step)
        self._bar.rewind(self.step)

    def stepped(
        self,
        step: int,
        metrics: Mapping[str, float],
        samples: Sequence[Mapping[str, Any]],
        inspected: Sequence[Inspected] = (),
    ) -> None:
        self.step = step
        self.folder.append("samples.jsonl", ({"step": step, **sample} for sample in samples))
        store.keep(self.folder, step, inspected)
        record = self._record("metrics.jsonl", step, metrics)
        self._bar.advance(step, record)
        self._show_evaluation()
        for warning in self._health.observe(record):
            # Not kept, because the report finds these again in the metrics.
            self.show_warning(warning.message)

    def evaluated(
        self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]
    ) -> None:
        self.keep_evaluation(step, metrics, samples)
        self._evaluation = f"held out, after step {step}:  {eval_figures.headline(metrics)}"
        if step == self.step:
            self._show_evaluation()

    def keep_evaluation(
        self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]
    ) -> None:
        """The figures come last, so that an evaluation that has them has all its responses."""
        self.folder.append(EVAL_SAMPLES, ({"step": step, **sample} for sample in samples))
        self._record("evals.jsonl", step, metrics)

    def _show_evaluation(self) -> None:
        if self._evaluation:
            terminal.say(self._console, self._evaluation)
        self._evaluation = None

    def _record(self, name: str, step: int, metrics: Mapping[str, float]) -> dict[str, Any]:
        finite = {key: float(value) for key, value in metrics.items() if math.isfinite(value)}
        record = {"step": step, **dict.fromkeys(metrics), **finite}
        self.folder.append(name, [record])
        self._loggers.log(step, finite)
        return record
