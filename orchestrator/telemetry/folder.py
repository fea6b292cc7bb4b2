"""The run folder: one run at a time, and files that a kill cannot leave half written."""

import fcntl
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from actors.errors import InputError
from actors.storage import Location
from orchestrator.telemetry import records

EXPORTED = ".exported"
"""Holds the step of the final model."""
EVAL_SAMPLES = "eval_samples.jsonl"
INSPECTED = "inspect.jsonl"
CHANGES = "changes.json"
DRIVER = ".driver"
"""At `checkpoint.uri`: the mark of the driver that started last."""
MLFLOW_RUN = "mlflow-run-id"
_MARK = ".mark"
_LOCK = ".lock"
_BY_STEP = ("metrics.jsonl", "samples.jsonl", "evals.jsonl", EVAL_SAMPLES, INSPECTED)
WRITTEN = (*_BY_STEP, "config.yaml", "checkpoints", "policy", "model", "trace.json")
RECORDS = (
    *_BY_STEP,
    *("config.yaml", "events.jsonl", "warnings.jsonl", "scale.json", ".rows-per-step", EXPORTED),
    *(MLFLOW_RUN, "wandb/run-id", CHANGES),
)
"""The files that `checkpoint.uri` holds too."""


class RunFolder:
    def __init__(self, path: Path, token: str, store: Location | None = None) -> None:
        self.path = path
        self.store = store or path
        """Where checkpoints and the final model go."""
        self.mark = (self.store / (DRIVER if self.is_mirrored else _MARK), token)
        """A file and its content, by which a worker tells that it sees this very store."""

    @property
    def is_mirrored(self) -> bool:
        return self.store != self.path

    @property
    def key(self) -> str:
        """The setting that names the store."""
        return "checkpoint.uri" if self.is_mirrored else "run.dir"

    @classmethod
    @contextmanager
    def open(cls, name: str, store: Location | None = None) -> Iterator[Self]:
        """The lock is the kernel's, so it goes when the process does, however that ends."""
        path = Path(name).expanduser().absolute()
        taken = [entry for entry in WRITTEN if (path / entry).exists()]
        if taken and not _is_run(path):
            raise InputError(
                f"run.dir: {path} is not a run folder, and a run would overwrite its {taken[0]}. "
                "Choose another folder."
            )
        try:
            (path / "logs").mkdir(parents=True, exist_ok=True)
            lock = (path / _LOCK).open("a")
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {path}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"run.dir: another run is using {path}. Stop it, or choose another folder."
                ) from None
            folder = cls(path, secrets.token_hex(8), store)
            folder.write(_MARK, folder.mark[1])
            yield folder

    def write(self, name: str, text: str) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.path / name)

    def read(self, name: str, default: Any, shape: Any = Any) -> Any:
        """A file that is not of the type `shape` is damaged."""
        path = self.path / name
        return records.read(path, TypeAdapter(shape)) if path.exists() else default

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        if text := "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines):
            with (self.path / name).open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                torn = file.read() not in (b"", b"\n")  # It must not take the new line with it.
                file.write(b"\n" * torn + text.encode())

    def records(self, name: str) -> Iterator[dict[str, Any]]:
        """Without the damaged lines, which `rewind` names."""
        return records.read_lines(self.path / name)

    def rewind(self, step: int, names: Iterable[str] = _BY_STEP) -> list[str]:
        """Cut each file after its last whole line up to `step`. Returns the damage it met."""
        damage = []
        for path in filter(Path.exists, (self.path / name for name in names)):
            kept, damaged = 0, []
            with path.open("rb") as file:
                for number, text in enumerate(iter(file.readline, b""), 1):
                    if (line := records.parse(text, records.STEPPED)) is None:
                        damaged.append(number)
                    elif line["step"] <= step:
                        kept = file.tell()
            os.truncate(path, kept)
            if damaged:
                damage.append(records.describe_damage(path, damaged))
        return damage


def _is_run(path: Path) -> bool:
    """A copy of a run folder may have lost its hidden files."""
    return (path / _LOCK).exists() or any(path.glob("checkpoints/step-*/manifest.json"))
