"""Submitting runs to a Ray cluster, and steering them."""

import io
import json
import os
import secrets
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from actors.errors import InputError, RunError
from orchestrator.jobs.api import JobsApi
from orchestrator.jobs.changing import Changed
from orchestrator.jobs.status import Status

_DISTRIBUTION = "parley-rlhf"
_STARTING = 600.0  # Seconds that a running job may take to check its config and begin to listen.


@dataclass(frozen=True)
class Submission:
    job: str
    notes: Sequence[str]
    """What the cluster has to provide: paths that it must see, and environment variables."""
    warnings: Sequence[str]
    """Versions that differ between this machine and the cluster."""


class Client:
    """`address` is that of the head node's dashboard, such as `http://127.0.0.1:8265`.

    The token comes from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or `~/.ray/auth_token`. A bad
    token, address, job or request raises InputError, and a failure of the cluster RunError.
    """

    def __init__(self, address: str) -> None:
        self._api = JobsApi(address)

    def submit(
        self,
        config: str | os.PathLike[str],
        overrides: Sequence[str] = (),
        *,
        stage: Literal["train", "sft", "rm"] = "train",
    ) -> Submission:
        """Start, or resume, the run that a YAML file or recipe describes. Does not wait for it."""
        from orchestrator.config.loader import load, plain
        from orchestrator.config.schema import schema_of
        from orchestrator.jobs.parcel import CONFIG, pack

        loaded = load(schema_of(stage), os.fspath(config), overrides)
        parcel = pack(loaded)
        warnings = list(self._skew())
        job = _name(stage)
        command = ["python", "-m", "parley", stage, CONFIG]
        self._api.submit(job, command, parcel.archive, run_dir=plain(loaded.run.dir))
        return Submission(job, parcel.notes, warnings)

    def jobs(self) -> list[Status]:
        """The cluster's jobs, the oldest first, as far as Ray knows them: without their steps."""
        return [each for each in self._api.jobs() if not each.job.startswith("parley-relay-")]

    def status(self, job: str) -> Status:
        status = self._api.status(job)
        if status.state != "running":
            return status
        answer = self._ask(status.job, {"status": True})
        return status.with_progress(answer) if answer else self._api.status(job)

    def logs(self, job: str) -> str:
        """The driver's output so far. The workers' is in the run folder, under `logs/`."""
        return self._api.logs(self._api.status(job).job)

    def follow(self, job: str) -> Iterator[str]:
        """The driver's output from its start, line by line, until the job ends."""
        status, seen = self._api.status(job), 0
        try:
            while True:
                *lines, unfinished = self._api.logs(status.job).split("\n")
                yield from lines[seen:]
                seen = max(seen, len(lines))
                if status.ended:
                    yield from [unfinished] if unfinished else []
                    return
                time.sleep(1)
                status = self._api.status(job)
        except InputError as error:
            raise RunError(f"lost sight of {job}, which may still be running: {error}") from None

    def wait(self, job: str) -> Status:
        """Return when the job has ended, however it does."""
        return self._api.wait(job)

    def scale(self, job: str, workers: Mapping[str, int]) -> Status:
        """Resize roles at the next step boundary, and return once the new workers are up."""
        answer = self._request(job, "scaled", {"scale": dict(workers)})
        return self._api.status(job).with_progress(answer)

    def set(self, job: str, overrides: Sequence[str]) -> Changed:
        """Change settings at a step boundary, and return once that is done."""
        from orchestrator.config.change import Change

        with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
            zipped.writestr(name := "change.json", Change.of(overrides).encode())
        return Changed(**self._request(job, "changed", {"set": name}, archive.getvalue()))

    def stop(self, job: str, *, now: bool = False) -> Status:
        """End the job after its current step, and return once the checkpoint is whole.

        With `now`, or if the run has not begun, Ray ends it and nothing more is saved.
        """
        status = self._api.status(job)
        if status.ended:
            return status
        listening = status.state == "running" and not now
        answer = self._ask(status.job, {"stop": True}) if listening else None
        if answer is None:
            self._api.kill(status.job)
        return self._api.wait(job).with_progress(answer or {})

    def _request(
        self, job: str, done: str, request: Mapping[str, Any], archive: bytes | None = None
    ) -> dict[str, Any]:
        """Wait until the run listens, and has `done` it."""
        deadline = time.monotonic() + _STARTING
        while not (status := self._api.status(job)).ended:
            if status.state == "pending":
                deadline = time.monotonic() + _STARTING
            elif answer := self._ask(status.job, request, archive):
                if error := answer.get("error"):
                    raise InputError(f"{job} was not {done}: {error}")
                return answer
            elif time.monotonic() > deadline:
                raise RunError(f"{job} does not answer. Is it a Parley run? See its logs")
            time.sleep(1)
        raise InputError(f"{job} has {status.state}, and only a running job can be {done}")

    def _ask(
        self, job: str, request: Mapping[str, Any], archive: bytes | None = None
    ) -> dict[str, Any] | None:
        """The run's answer. None if it has not begun to listen, or has ended."""
        from orchestrator.cluster import mailbox

        command = ["python", "-m", mailbox.__name__, job, json.dumps(request)]
        answer: dict[str, Any] | None = json.loads(self._on_head(command, mailbox.ANSWER, archive))
        return answer

    def _skew(self) -> Iterator[str]:
        from importlib.metadata import version

        label = "parley-version: "
        script = f"import importlib.metadata as m; print({label!r} + m.version({_DISTRIBUTION!r}))"
        for name, here, there in (
            ("Ray", version("ray"), self._api.ray_version()),
            ("Parley", version(_DISTRIBUTION), self._on_head(["python", "-c", script], label)),
        ):
            if here != there:
                yield f"this machine has {name} {here}, and the cluster has {there}"

    def _on_head(self, command: Sequence[str], label: str, archive: bytes | None = None) -> str:
        """What the command printed after `label`."""
        status, output = self._api.run(_name("relay"), command, archive)
        for line in output.split("\n"):
            if line.startswith(label):
                return line.removeprefix(label)
        reason = (output.strip() or status.message).rpartition("\n")[2]
        raise RunError(
            f"the head node could not run Parley: {reason}. "
            f"Every node needs {_DISTRIBUTION} installed for the `python` on its PATH"
        )


def _name(kind: str) -> str:
    return f"parley-{kind}-{secrets.token_hex(4)}"
