"""The driver's handle on one actor: calls with a deadline, and one error for every death."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.errors import RunError
from orchestrator.cluster.actor import Crash, Host, Process
from orchestrator.cluster.placement import Seat

logger = logging.getLogger(__name__)
_Actor = ray.remote(num_cpus=0, max_restarts=0)(Host)


class WorkerLost(RunError):
    """A worker died, hung or crashed. Another might succeed."""

    def __init__(self, role: str, message: str, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.role = role
        self.out_of_memory = out_of_memory


class Worker:
    process: Process

    def __init__(self, role: str, rank: int, seat: Seat, timeout: float) -> None:
        self.role = role
        self.rank = rank
        self.seat = seat
        self.ready = False
        """Its role is loaded, and it has not failed since."""
        self.loss: WorkerLost | None = None
        """How it failed."""
        self.busy = 0.0
        """Seconds spent in its role's methods."""
        self._timeout = timeout
        self._actor = _Actor.options(scheduling_strategy=seat.strategy).remote()

    async def ask(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        """Call a method of the Host."""
        return await self._answer(getattr(self._actor, method).remote(*args), timeout)

    async def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        """Call a method of the role."""
        result, seconds = await self.ask("call", method, *args, timeout=timeout)
        self.busy += seconds
        return result

    async def stream(self, method: str, *args: Any) -> AsyncIterator[Any]:
        """Call a generator of the role. The deadline applies to each item."""
        references = self._actor.stream.remote(method, *args)
        while (reference := await self._answer(anext(references, None))) is not None:
            item, seconds = await self._answer(reference)
            self.busy += seconds
            yield item

    def kill(self) -> None:
        self.ready = False
        ray.kill(self._actor)

    async def _answer(self, pending: Awaitable[Any], timeout: float | None = None) -> Any:
        timeout = timeout or self._timeout
        try:
            return await asyncio.wait_for(pending, timeout)
        except TimeoutError:
            self._kill_process()
            raise self._lost(f"gave no answer in {timeout:g} s") from None
        except ray.exceptions.RayTaskError as error:
            if not isinstance(crash := error.cause, Crash):
                raise error.cause from None
            logger.error("%s worker %d:\n%s", self.role, self.rank, crash.trace)
            raise self._lost(f"raised {crash.summary}", crash.out_of_memory) from None
        except ray.exceptions.OutOfMemoryError:
            raise self._lost("was killed, because its node ran out of memory", True) from None
        except ray.exceptions.RayError as error:
            logger.error("%s worker %d: %s", self.role, self.rank, error)
            raise self._lost("died") from None

    def _lost(self, what: str, out_of_memory: bool = False) -> WorkerLost:
        self.kill()
        story = f"{self.role} worker {self.rank} {what}"
        self.loss = self.loss or WorkerLost(self.role, story, out_of_memory)
        return self.loss

    def _kill_process(self) -> None:
        """Ray only asks a worker to exit, which one that is stopped cannot do."""
        if hasattr(self, "process"):
            there = NodeAffinitySchedulingStrategy(self.process.node, soft=False)
            _kill.options(scheduling_strategy=there).remote(self.process.pid)


@ray.remote(num_cpus=0, max_retries=0)  # type: ignore[untyped-decorator]
def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
