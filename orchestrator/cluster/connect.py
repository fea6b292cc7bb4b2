"""Joining a Ray cluster, or embedding a private one."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from subprocess import Popen
from typing import Any

from actors.environ import temporarily
from actors.errors import InputError
from orchestrator.cluster.guard import Guard
from orchestrator.config.job import job_id

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # A call's error is in both of its return values.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload this folder.
}
_QUIET: dict[str, Any] = {"log_to_driver": False, "configure_logging": False}
Say = Callable[[str], None]

worker_environment: dict[str, str] = {}
"""What each worker sets first."""


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def embeds(address: str | None) -> bool:
    return address is None and job_id() is None


@contextlib.contextmanager
def connect(
    address: str | None,
    last_words: Say = _to_stderr,
    metrics_port: int | None = None,
    **options: Any,
) -> Iterator[None]:
    """`metrics_port` and `options`, such as `num_cpus`, are for an embedded cluster.

    If it dies, `last_words` tells the user, and the process ends.
    """
    os.environ.update(_ALWAYS)
    if embeds(address):
        options |= _serving_metrics(metrics_port) if metrics_port else {}
        with _embedded(options, last_words):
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


def _serving_metrics(port: int) -> dict[str, int]:
    """They need no token. The cluster's would let a scraper run code, and nobody is told it."""
    try:
        socket.create_server(("127.0.0.1", port)).close()  # Or Ray would die, and not say why.
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"run.metrics_port: cannot use {port}: {reason}. Choose another") from None
    os.environ["RAY_AUTH_SKIP_METRICS"] = "1"
    return {"_metrics_export_port": port}


@contextlib.contextmanager
def _embedded(options: Mapping[str, Any], last_words: Say) -> Iterator[None]:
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
                ray.init("local", include_dashboard=False, _temp_dir=home, **_QUIET, **options)
            _supervise(ray, guard, ending, last_words)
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


def _supervise(ray: Any, guard: Guard, ending: threading.Lock, last_words: Say) -> None:
    """Take charge of how Ray's own processes end. It has no public call for any of this."""
    internals = ray._private.worker
    internals._worker_logs_enabled = False  # It would print a dead raylet's log.
    for name, (daemon,) in internals._global_node.all_processes.items():
        # Ray would wait a second for each to answer a SIGTERM that it has blocked.
        daemon.process.terminate = daemon.process.kill
        if name in ("raylet", "gcs_server"):
            arguments = (name, daemon.process, guard, ending, last_words)
            threading.Thread(target=_exit_with, args=arguments, daemon=True).start()


def _exit_with(
    name: str, daemon: "Popen[bytes]", guard: Guard, ending: threading.Lock, last_words: Say
) -> None:
    """End the driver if this process of Ray's dies while the cluster is in use.

    An exception would not do: calls into Ray then hang, and so would those that clean up.
    """
    status = daemon.wait()
    if not ending.acquire(blocking=False):
        return
    try:
        how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        last_words(f"error: Ray's {name} {how}. The same command resumes the run.")
        guard.clean_up()
    finally:
        os._exit(1)


def _import_ray() -> Any:
    import ray

    logger = logging.getLogger("ray")
    logger.handlers.clear()
    logger.propagate = True
    return ray
