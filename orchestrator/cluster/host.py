"""The worker's side: what holds a role, in a Ray actor or in the driver's own process."""

import gc
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from actors.rendezvous import Address, serve_store
from actors.work import Meter, Work

R = TypeVar("R")
T = TypeVar("T")


class Host(Generic[R]):
    role: R

    def start(self, build: Callable[[], R]) -> list[str]:
        """Returns what the role has to tell the user."""
        # Loading makes millions of objects that never die, and searching them is slow.
        gc.freeze()
        gc.disable()
        try:
            self.role = build()
            gc.collect()
            gc.freeze()
        finally:
            gc.enable()
        return list(getattr(self.role, "notes", list)())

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
