"""A real Ray cluster of three nodes, on loopback addresses and behind a token."""

import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil

HEAD, *WORKERS = NODES = ("127.0.0.2", "127.0.0.3", "127.0.0.4")
BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind((HEAD, 0))
        return probe.getsockname()[1]


def until(condition, failed=lambda: None, pause=0.1):
    """`failed` returns an explanation once waiting has become pointless."""
    deadline = time.monotonic() + 600
    while not (found := condition()):
        reason = failed()
        assert not reason, reason
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


def await_deletions():
    """A client deletes its relay jobs a moment after it has answered."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()


class Cluster:
    """Each node declares one core."""

    def __init__(self, home, workers=WORKERS, launcher=()):
        """`launcher` is a command that each node's own is appended to."""
        self.home, self._workers, self._launcher = home, workers, launcher
        self.token = secrets.token_hex(32)
        self.nodes = {}
        # Without this file in its home, a head node asks the clouds' metadata servers where it is.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {name: value for name, value in os.environ.items() if name[:4] != "RAY_"}
        self.environment = inherited | {
            "HOME": str(home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            # A head reports even that statistics are off, unless it has no URL to report to.
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_health_check_period_ms": "1000",
        }

    def mend(self):
        """Start the nodes that are not up."""
        if HEAD not in self.nodes:
            self.port, dashboard = free_port(), free_port()
            self.address = f"http://{HEAD}:{dashboard}"
            options = [f"--port={self.port}", f"--temp-dir={self.home / 'ray'}"]
            options += [f"--dashboard-host={HEAD}", f"--dashboard-port={dashboard}"]
            self._start(HEAD, "--head", *options)
        for node in self._workers:  # One by one, or two of them pick the same name for a socket.
            if node not in self.nodes:
                self._start(node, f"--address={HEAD}:{self.port}")

    def kill(self, *nodes):
        """As a power cut would: every process of the nodes at once, without warning."""
        roots = [root for root in map(self.nodes.pop, nodes) if root.poll() is None]
        victims = [each for root in roots for each in (root, *root.children(recursive=True))]
        for process in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for root in roots:
            root.wait()

    def jobs(self):
        headers = {"Authorization": f"Bearer {self.token}"}
        reply = httpx.get(f"{self.address}/api/jobs/", headers=headers, timeout=120)
        return {job["submission_id"]: job for job in reply.json() if job["submission_id"]}

    def _start(self, node, *options):
        command = [BIN / "ray", "start", "--block", f"--node-ip-address={node}", *options]
        command += ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={100 * 2**20}"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--include-log-monitor=false"]
        command += [f"--dashboard-agent-listen-port={free_port()}"]
        log = self.home / f"{node}.log"
        with log.open("w") as output:
            self.nodes[node] = process = psutil.Popen(
                [*self._launcher, *command],
                stdout=output,
                stderr=output,
                cwd=self.home,
                env=self.environment | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        until(
            lambda: "Ray runtime started" in log.read_text(),
            lambda: process.poll() is not None and log.read_text(),
        )
