"""Workers as objects in the driver's own process, for debuggers and tests.

Roles run on the main thread, one call at a time, since that is where debuggers and the signals
of users' rules work. The driver's event loop moves to another thread.
"""

import asyncio
import gc
import math
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import psutil

from actors.config import WorkersConfig
from actors.errors import InputError, RunError
from orchestrator.cluster import out_of_memory
from orchestrator.cluster.host import Host
from orchestrator.cluster.worker import Process, Worker
from orchestrator.plan.placement import Colocation, Need, Node

R = TypeVar("R")
T = TypeVar("T")
_Calls = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class InProcessWorker(Worker[R]):
    """It has no time limit, and an unforeseen error keeps its traceback and ends the run."""

    def __init__(
        self, role: str, config: WorkersConfig, gpus: Sequence[str], calls: _Calls
    ) -> None:
        super().__init__(role, 0, gpus)
        self._config = config
        self._host: Host[R] = Host()
        self._calls = calls

    async def prepare(self, log: Path, on_cpu: bool) -> None:
        self.process = Process("here", "127.0.0.1", os.getpid(), os.cpu_count() or 1)

    async def use_threads(self, threads: int) -> None:
        """The roles share the process's own."""

    async def ask(
        self, request: Callable[[Host[R]], T], at_least: float = 0, concurrent: bool = False
    ) -> T:
        if concurrent:
            return await asyncio.to_thread(request, self._host)
        answer: Future[T] = Future()
        self._calls.put((answer, partial(request, self._host)))
        try:
            return await asyncio.wrap_future(answer)
        except Exception as error:
            if not out_of_memory.is_out_of_memory(error):
                raise
            # A second attempt would share this process with what the first one left.
            advice = out_of_memory.advice(self.role, self._config, self.phase)
            story = f"{self.role} ran out of memory in its {self.phase} phase: {error!r}"
            raise RunError(f"{story}. {advice}") from error


class InProcessCluster:
    def __init__(self, roles: Mapping[str, WorkersConfig]) -> None:
        import torch

        self.colocations: list[Colocation] = []
        self._gpus = ["0"] if torch.cuda.is_available() else []
        self._roles: dict[str, WorkersConfig] = {}
        self._calls: _Calls = SimpleQueue()
        for role, config in roles.items():
            self.admit(role, config)

    def admit(self, role: str, config: WorkersConfig) -> None:
        """Nothing is reserved or offloaded, and the roles that compute take turns."""
        self._roles[role] = config
        need = Need(0, None, Need.of(config, False).computes)
        self.colocations.append(Colocation(role, {role: need}))

    def nodes(self) -> list[Node]:
        """A GPU gets no plan, because these roles do not leave it between their turns."""
        free = {"CPU": math.inf, "memory": psutil.virtual_memory().available}
        return [] if self._gpus else [Node("here", {}, free)]

    async def reserve(self, workers: Mapping[str, int]) -> None:
        if any(count > 1 for count in workers.values()):
            raise InputError("run.in_process: each role has one worker. Run on Ray to have more")

    def trim(self, workers: Mapping[str, int]) -> None:
        """Nothing is reserved."""

    async def spawn(self, role: str, rank: int, timeout: float) -> InProcessWorker[Any]:
        return InProcessWorker(role, self._roles[role], self._gpus, self._calls)

    def run(self, driver: Coroutine[Any, Any, T]) -> T:
        with ThreadPoolExecutor(1, "driver") as thread, closing(asyncio.new_event_loop()) as loop:
            task = loop.create_task(driver)
            running = thread.submit(loop.run_until_complete, task)
            running.add_done_callback(lambda _: self._calls.put(None))
            try:
                self._serve()
            finally:  # A signal may have ended that early.
                loop.call_soon_threadsafe(task.cancel)
                wait([running])
                gc.unfreeze()
            return running.result()

    def _serve(self) -> None:
        for answer, call in iter(self._calls.get, None):
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(call())
                except Exception as error:
                    answer.set_exception(error)
