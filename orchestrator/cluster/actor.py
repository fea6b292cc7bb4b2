"""The one Ray actor. It hosts any role, and is all that a role ever sees of Ray."""

import gc
import os
import pkgutil
import socket
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray

from actors.errors import ParleyError
from actors.rendezvous import Address, serve_store
from actors.weight_sync.channel_info import SyncFailed
from orchestrator.cluster.heap import reuse_memory

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


class Process(NamedTuple):
    node: str
    host: str
    pid: int
    cores: int
    """Of the node."""


class Crash(Exception):
    """An unforeseen error, as text, so that the driver imports nothing to read it."""

    def __init__(self, summary: str, trace: str, out_of_memory: bool) -> None:
        super().__init__(summary, trace, out_of_memory)
        self.summary, self.trace, self.out_of_memory = summary, trace, out_of_memory


class Host:
    _role: Any = None

    def prepare(self, environment: Mapping[str, str], log: Path, on_cpu: bool) -> Process:
        """Runs before torch is imported, which reads the environment once."""
        if on_cpu:
            reuse_memory()
        host = ray.util.get_node_ip_address()
        os.environ.update(_network(host) | dict(os.environ) | dict(environment))
        with suppress(OSError), log.open("a") as file:  # Else Ray's own log keeps the output.
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        node = ray.get_runtime_context().get_node_id()
        declared = next(n["Resources"].get("CPU", 1) for n in ray.nodes() if n["NodeID"] == node)
        return Process(node, host, os.getpid(), min(int(declared), len(os.sched_getaffinity(0))))

    def sees(self, path: Path, content: str) -> bool:
        return path.is_file() and path.read_text() == content

    def serve_store(self, timeout: float) -> Address:
        self._store, address = serve_store(ray.util.get_node_ip_address(), timeout)
        return address

    def start(self, role: str, arguments: Mapping[str, Any]) -> list[str]:
        """Build the role from its import path. Returns what it has to tell the user."""
        with _reported():
            # Loading makes millions of objects that never die, and searching them is slow.
            gc.disable()
            self._role = pkgutil.resolve_name(role)(**arguments)
            gc.collect()
            gc.freeze()
            gc.enable()
            return list(getattr(self._role, "notes", list)())

    def fit_in(self, workers: int, threads: int) -> None:
        """Adapt to the size of the group, whose workers divide cores and rate limits."""
        if config := getattr(self._role, "config", None):
            config.workers = workers
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):
            torch._C.set_num_threads(threads)  # vLLM replaces the public function with a warning.

    def call(self, method: str, *args: Any) -> tuple[Any, float]:
        """The result, and the seconds that it took. "module:function" needs no role."""
        began = time.perf_counter()
        with _reported():
            find = pkgutil.resolve_name if ":" in method else self._method
            return find(method)(*args), time.perf_counter() - began

    def stream(self, method: str, *args: Any) -> Iterator[tuple[Any, float]]:
        began = time.perf_counter()
        with _reported():
            for item in self._method(method)(*args):
                yield item, time.perf_counter() - began
                began = time.perf_counter()

    def close(self) -> None:
        if hasattr(self._role, "close"):
            self._role.close()

    def _method(self, name: str) -> Any:
        return attrgetter(name)(self._role)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (ParleyError, SyncFailed):
        raise
    except Exception as error:
        traceback.print_exc()
        full = isinstance(error, MemoryError) or any(w in str(error) for w in _OUT_OF_MEMORY)
        raise Crash(f"{type(error).__name__}: {error}", traceback.format_exc(), full) from None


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
