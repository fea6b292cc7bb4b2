"""The one Ray actor. It hosts any role, and is all that a role ever sees of Ray."""

import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray

from actors.errors import ParleyError
from actors.progress import report_progress, watch_progress
from actors.weight_sync.channel_info import SyncFailed
from orchestrator.cluster.heap import release_memory, reuse_memory, use_huge_pages
from orchestrator.cluster.host import Host
from orchestrator.cluster.out_of_memory import is_out_of_memory
from orchestrator.cluster.ray_store import Parcel, pack
from orchestrator.cluster.worker import Process


class Crash(Exception):
    """An unforeseen error, as text, so that the driver imports nothing to read it."""

    def __init__(self, summary: str, trace: str, out_of_memory: bool) -> None:
        super().__init__(summary, trace, out_of_memory)
        self.summary, self.trace, self.out_of_memory = summary, trace, out_of_memory


class Actor:
    def __init__(self) -> None:
        self._host: Host[Any] = Host()
        self._on_cpu = False

    def prepare(
        self, environment: Mapping[str, str], log: Path, on_cpu: bool
    ) -> tuple[Process, str]:
        """Runs before torch is imported, which reads the environment once.

        Returns the process, and the file that shows its progress.
        """
        _outlive_sigterm()
        self._on_cpu = on_cpu
        if on_cpu:
            use_huge_pages()
        host = ray.util.get_node_ip_address()
        os.environ.update(_network(host) | dict(os.environ) | dict(environment))
        with suppress(OSError), log.open("a") as file:  # Else Ray's own log keeps the output.
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        node = ray.get_runtime_context().get_node_id()
        declared = next(n["Resources"] for n in ray.nodes() if n["NodeID"] == node)
        cores = min(int(declared.get("CPU", 1)), len(os.sched_getaffinity(0)))
        return Process(node, host, os.getpid(), cores, declared.get("memory", 0)), watch_progress()

    def use_threads(self, threads: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):
            torch._C.set_num_threads(threads)  # vLLM replaces the public function with a warning.

    @ray.method(num_returns=2)  # type: ignore[untyped-decorator]
    def serve(self, request: Callable[[Host[Any]], object]) -> tuple[bytes, Parcel | None]:
        report_progress()
        try:
            return pack(request(self._host))
        except (ParleyError, SyncFailed):
            raise
        except Exception as error:
            traceback.print_exc()
            full = is_out_of_memory(error)
            raise Crash(f"{type(error).__name__}: {error}", traceback.format_exc(), full) from None
        finally:
            if self._on_cpu:
                release_memory()
                if hasattr(self._host, "role"):
                    reuse_memory()


def _outlive_sigterm() -> None:
    """An embedded cluster blocks it, so that the run can save. A worker's children must not."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _network(host: str) -> dict[str, str]:
    """Defaults that keep every library on the interface that Ray uses."""
    interface = next(
        (
            name
            for name, addresses in psutil.net_if_addrs().items()
            if any(a.family == socket.AF_INET and a.address == host for a in addresses)
        ),
        "lo" if host.startswith("127.") else None,
    )
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if interface else ()
    return {"VLLM_HOST_IP": host} | dict.fromkeys(names, str(interface))
