"""The worker's side: what holds a role, in a Ray actor or in the driver's own process."""

import gc
import importlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from actors.rendezvous import Address, serve_store
from actors.work import Meter, Work

R = TypeVar("R")
T = TypeVar("T")

# Slow to import, and free of users' code, which should run only in a worker that is at work.
_PRELOADED = ("actors", "torch", "transformers", "peft", "deepspeed", "vllm")


class Host(Generic[R]):
    role: R

    def preload(self, modules: Iterable[str]) -> None:
        with _long_lived():
            for name in modules:
                with suppress(Exception):  # Libraries make some up. `start` meets any real fault.
                    importlib.import_module(name)

    def start(self, build: Callable[[], R]) -> list[str]:
        """Returns what the role has to tell the user."""
        with _long_lived():
            self.role = build()
        return list(getattr(self.role, "notes", list)())

    def modules(self) -> list[str]:
        """What a spare for this worker should `preload`."""
        return [name for name in list(sys.modules) if name.partition(".")[0] in _PRELOADED]

    def timed(self, method: Callable[[R], T]) -> tuple[T, Work]:
        """The result, and what it took."""
        began = time.perf_counter()
        result, work = method(self.role), Work(time.perf_counter() - began)
        meter = getattr(self.role, "meter", None)
        return result, work + meter.take() if isinstance(meter, Meter) else work

    def hook(self, name: str) -> None:
        """Call `sleep`, `wake` or `close`. A role need not have them."""
        if method := getattr(self.role, name, None):
            method()

    def resized(self, workers: int) -> None:
        """The workers of a group divide its rate limits."""
        if config := getattr(self.role, "config", None):
            config.workers = workers

    def serve_store(self, host: str, timeout: float) -> Address:
        self._store, address = serve_store(host, timeout)
        return address


@contextmanager
def _long_lived() -> Iterator[None]:
    """Loading makes millions of objects that never die, and searching them is slow."""
    gc.freeze()
    gc.disable()
    try:
        yield
        gc.collect()
        gc.freeze()
    finally:
        gc.enable()
