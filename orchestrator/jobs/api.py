"""Ray's Jobs API, by its REST specification.

Ray's own client would import all of Ray, wait for ever on a silent host, and let RAY_ADDRESS
overrule the address that it was given.
"""

import hashlib
import math
import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Timer
from typing import Any
from urllib.parse import quote, urlsplit

from actors.errors import InputError, ParleyError, RunError
from orchestrator.jobs.status import Status

_EXAMPLE = "the head node's dashboard, such as http://127.0.0.1:8265"
# Seconds. Ray's monitor looks at a job once a second. If the job is deleted before the monitor
# has seen it end, it comes back as a failed one.
_MONITOR_LAG = 2.5


class JobsApi:
    def __init__(self, address: str) -> None:
        import httpx

        self.address = _url(address)
        self._token, self._token_source = _token()
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            timeout=httpx.Timeout(120, connect=10),
            limits=httpx.Limits(max_keepalive_connections=0),  # So there is nothing to close.
        )

    def ray_version(self) -> str:
        with suppress(RunError, ValueError, KeyError, TypeError):
            return str(self._request("GET", "version").json()["ray_version"])
        raise self._not_ray()

    def submit(
        self, job: str, command: Sequence[str], archive: bytes | None = None, **metadata: str
    ) -> None:
        """`archive` is a zip file, which becomes the working directory on every node."""
        environment = {}
        if archive is not None:
            name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip"
            self._request("PUT", f"packages/gcs/{name}", content=archive)
            environment["working_dir"] = f"gcs://{name}"
        body = {"submission_id": job, "entrypoint": shlex.join(command), "runtime_env": environment}
        self._request("POST", "jobs/", json=body | {"metadata": metadata})

    def status(self, job: str) -> Status:
        """As far as Ray knows it."""
        with suppress(ValueError, KeyError, TypeError):
            if (found := self._about("GET", job).json())["submission_id"]:
                return _status(found)
        raise self._unknown(job)

    def jobs(self) -> list[Status]:
        """Those that were submitted, the oldest first."""
        with suppress(RunError, ValueError, KeyError, TypeError):
            found = [each for each in self._request("GET", "jobs/").json() if each["submission_id"]]
            return sorted(map(_status, found), key=lambda status: status.started or math.inf)
        raise self._not_ray()

    def logs(self, job: str) -> str:
        return str(self._about("GET", job, "/logs").json()["logs"])

    def kill(self, job: str) -> None:
        self._about("POST", job, "/stop")

    def wait(self, job: str) -> Status:
        pause = 0.1
        while not (status := self.status(job)).ended:
            time.sleep(pause)
            pause = min(pause * 1.2, 2)
        return status

    def run(
        self, job: str, command: Sequence[str], archive: bytes | None = None
    ) -> tuple[Status, str]:
        """Run a short command on the head node for its output, and leave no job behind."""
        self.submit(job, command, archive)
        try:
            return self.wait(job), self.logs(job)
        finally:
            with suppress(ParleyError):
                if not self.status(job).ended:
                    self.kill(job)
                    self.wait(job)
            Timer(_MONITOR_LAG, self._delete, [job]).start()

    def _delete(self, job: str) -> None:
        with suppress(ParleyError):
            self._about("DELETE", job)

    def _about(self, method: str, job: str, action: str = "") -> Any:
        return self._request(method, f"jobs/{quote(job, safe='')}{action}", job)

    def _request(self, method: str, path: str, job: str | None = None, **body: Any) -> Any:
        import httpx

        try:
            response = self._http.request(method, f"{self.address}/api/{path}", **body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InputError(
                f"cannot reach {self.address}: {str(error) or type(error).__name__}. "
                f"Check that the cluster is up, and that this is {_EXAMPLE}"
            ) from None
        if response.status_code in (401, 403):
            raise InputError(self._refusal(response.status_code))
        if response.status_code == 404 and job is not None:
            raise self._unknown(job)
        if not response.is_success:
            reason = response.text.strip().rpartition("\n")[2][:300]  # Ray sends tracebacks.
            raise RunError(f"{self.address} answered {response.status_code}: {reason}")
        return response

    def _not_ray(self) -> InputError:
        return InputError(f"{self.address} is not Ray's Jobs API. Give the address of {_EXAMPLE}")

    def _unknown(self, job: str) -> InputError:
        return InputError(f"{self.address} has no job {job!r}. `parley jobs` shows those it has")

    def _refusal(self, status: int) -> str:
        fix = "Set RAY_AUTH_TOKEN to the token that the cluster was started with"
        if not self._token:
            return f"{self.address} needs a token. {fix}, or put it in ~/.ray/auth_token"
        if status == 401:  # How a cluster without authentication answers to any token.
            fix += ", or RAY_AUTH_MODE=disabled if it has none"
        return f"{self.address} refused the token in {self._token_source}. {fix}"


def _status(found: dict[str, Any]) -> Status:
    started, ended = ((found.get(key) or 0) / 1000 for key in ("start_time", "end_time"))
    return Status(
        found["submission_id"],
        found["status"].lower(),
        found.get("message") or "",
        found.get("driver_exit_code"),
        run_dir=(found.get("metadata") or {}).get("run_dir"),
        started=started or None,
        seconds=max((ended or time.time()) - started, 0) if started else None,
    )


def _url(address: str) -> str:
    if "@" in address:
        raise InputError("the address must hold no password. Put the token in RAY_AUTH_TOKEN")
    url = address if "://" in address else f"http://{address}"
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise InputError(f"{address!r} is no HTTP address. Give that of {_EXAMPLE}")


def _token() -> tuple[str, str]:
    """The token, if there is one, and where it came from. Ray looks in the same order."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return "", ""
    token, source = os.environ.get("RAY_AUTH_TOKEN", "").strip(), "RAY_AUTH_TOKEN"
    if not token:
        named = os.environ.get("RAY_AUTH_TOKEN_PATH")
        source = named or str(Path.home() / ".ray" / "auth_token")
        try:
            token = Path(source).read_text(errors="replace").strip()
        except OSError as error:
            if named:
                reason = f"cannot read {named}: {error.strerror}"
                raise InputError(f"RAY_AUTH_TOKEN_PATH: {reason}") from None
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{source} holds no token: a token is one line of ASCII text")
    return token, source
