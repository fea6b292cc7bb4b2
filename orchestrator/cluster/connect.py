"""Joining a Ray cluster, or embedding a private one."""

import contextlib
import logging
import os
import secrets
import signal
import site
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from subprocess import Popen
from typing import Any

from actors.environ import temporarily
from actors.errors import InputError
from orchestrator.cluster.guard import Guard
from orchestrator.config.job import job_id
from orchestrator.telemetry import terminal

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload this folder.
}
_QUIET: dict[str, Any] = {"log_to_driver": False, "configure_logging": False}

worker_environment: dict[str, str] = {}
"""What each worker sets first."""


def embeds(address: str | None) -> bool:
    return address is None and job_id() is None


@contextlib.contextmanager
def connect(address: str | None, **resources: Any) -> Iterator[None]:
    """`resources` are those that an embedded cluster declares, if not the machine's own."""
    os.environ.update(_ALWAYS)
    if embeds(address):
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
    ending = threading.Lock()  # Taken by the thread that ends the cluster.
    with contextlib.ExitStack() as stack:
        with _signals_blocked():
            guard = Guard()
            stack.callback(guard.clean_up)
            stack.callback(ray.shutdown)
            stack.callback(ending.acquire)
            home = guard.folder
            # Without this file at home, a head node asks the clouds' metadata servers where it is.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            with temporarily(HOME=home, PYTHONUSERBASE=site.getuserbase(), **guard.environment):
                ray.init("local", include_dashboard=False, _temp_dir=home, **_QUIET, **resources)
            _supervise(ray, guard, ending)
        yield


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Processes that start in here keep the block, and pass it on to theirs.

    A terminal or a scheduler signals all of them, and the driver needs them in order to save.
    """
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM})
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray's own would get a signal that has waited.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _supervise(ray: Any, guard: Guard, ending: threading.Lock) -> None:
    """Take charge of how Ray's own processes end. It has no public call for any of this."""
    internals = ray._private.worker
    internals._worker_logs_enabled = False  # It would print a dead raylet's log.
    for name, (daemon,) in internals._global_node.all_processes.items():
        # Ray would wait a second for each to answer a SIGTERM that it has blocked.
        daemon.process.terminate = daemon.process.kill
        if name in ("raylet", "gcs_server"):
            arguments = (name, daemon.process, guard, ending)
            threading.Thread(target=_exit_with, args=arguments, daemon=True).start()


def _exit_with(name: str, daemon: "Popen[bytes]", guard: Guard, ending: threading.Lock) -> None:
    """End the driver if this process of Ray's dies while the cluster is in use.

    An exception would not do: calls into Ray then hang, and so would those that clean up.
    """
    status = daemon.wait()
    if not ending.acquire(blocking=False):
        return
    try:
        how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        terminal.last_words(f"error: Ray's {name} {how}. The same command resumes the run.")
        guard.clean_up()
    finally:
        os._exit(1)


def _import_ray() -> Any:
    import ray

    logger = logging.getLogger("ray")
    logger.handlers.clear()
    logger.propagate = True
    return ray
