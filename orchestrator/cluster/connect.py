"""Joining a Ray cluster, or embedding a private one."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from actors.environ import temporarily
from actors.errors import InputError
from orchestrator.config.job import job_id

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload this folder.
}
_QUIET: dict[str, Any] = {"log_to_driver": False, "configure_logging": False}

worker_environment: dict[str, str] = {}
"""What each worker sets first."""


@contextlib.contextmanager
def connect(address: str | None, **resources: Any) -> Iterator[None]:
    """`resources` are those that an embedded cluster declares, if not the machine's own."""
    os.environ.update(_ALWAYS)
    if address is None and job_id() is None:
        with _embedded(resources):
            yield
        return
    ray = _import_ray()
    try:
        ray.init(address or "auto", **_QUIET)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"run.address: cannot join the cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _embedded(resources: Mapping[str, Any]) -> Iterator[None]:
    """On loopback only, behind a token, contacting no other host, and gone afterwards."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # The switch that makes Ray keep to loopback.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    ray = _import_ray()
    worker_environment["HOME"] = str(Path.home())
    others = set(psutil.Process().children(recursive=True))
    # Ray's sockets go here, and their paths have to be short.
    with tempfile.TemporaryDirectory(
        prefix="parley-", dir="/tmp", ignore_cleanup_errors=True
    ) as home:
        # Without this file in its home, a head node asks the clouds' metadata servers where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with temporarily(HOME=home, PYTHONUSERBASE=site.getuserbase()):
                ray.init("local", include_dashboard=False, _temp_dir=home, **_QUIET, **resources)
            yield
        finally:
            # Found first, because a process whose parent has died is no longer a descendant.
            started = set(psutil.Process().children(recursive=True)) - others
            ray.shutdown()
            for process in started:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(list(started), timeout=2)


def _import_ray() -> Any:
    import ray

    logger = logging.getLogger("ray")
    logger.handlers.clear()
    logger.propagate = True
    return ray
