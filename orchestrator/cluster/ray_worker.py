"""A worker as a Ray actor. Ray's heartbeats show that it lives, and its progress that it works."""

import asyncio
import logging
import math
import os
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.environ import GIVEN_GPUS
from orchestrator.cluster.connect import worker_environment
from orchestrator.cluster.host import Host
from orchestrator.cluster.ray_actor import Actor, Crash
from orchestrator.cluster.ray_store import unpack
from orchestrator.cluster.worker import Worker

R = TypeVar("R")
T = TypeVar("T")

logger = logging.getLogger(__name__)
_Actor = ray.remote(num_cpus=0, max_restarts=0, enable_task_events=False)(Actor)
_STARTING = 1800.0  # Seconds. Ray may have to build the job's environment first.
_LOOKING = 60.0  # Seconds in which a sound node tells of a worker's progress.
_LIBRARIES = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # After a dump, torch ends a worker that could go on.
}


class RayWorker(Worker[R]):
    def __init__(
        self, role: str, rank: int, gpus: Sequence[str], strategy: Any, timeout: float
    ) -> None:
        super().__init__(role, rank, gpus)
        self._timeout = timeout
        self._progress_file: str | None = None
        self._actor = _Actor.options(scheduling_strategy=strategy).remote()

    async def prepare(self, log: Path, on_cpu: bool) -> None:
        environment = _LIBRARIES | worker_environment
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        environment[GIVEN_GPUS] = str(len(self.gpus))
        preparing = self._actor.prepare.remote(environment, log, on_cpu)
        self.process, self._progress_file = await self._answer(preparing, _STARTING)

    async def use_threads(self, threads: int) -> None:
        await self._answer(self._actor.use_threads.remote(threads))

    async def ask(
        self, request: Callable[[Host[R]], T], at_least: float = 0, concurrent: bool = False
    ) -> T:
        rest, parcel = self._actor.serve.remote(request)
        answer: T = unpack(await self._answer(rest, at_least), parcel)
        return answer

    def kill(self) -> None:
        super().kill()
        ray.kill(self._actor)

    async def _answer(self, reference: Awaitable[Any], at_least: float = 0) -> Any:
        answer = asyncio.ensure_future(reference)
        left = timeout = max(self._timeout, at_least)
        try:
            while not answer.done():
                if left <= 0:
                    self._kill_process()
                    raise self.lose(f"gave no answer in {timeout:g} s")
                await asyncio.wait([answer], timeout=left)
                if not answer.done():
                    left = timeout - await self._seconds_without_progress()
            return answer.result()
        except ray.exceptions.RayTaskError as error:
            if not isinstance(crash := error.cause, Crash):
                raise error.cause from None
            logger.error("%s worker %d:\n%s", self.role, self.rank, crash.trace)
            raise self.lose(f"raised {crash.summary}", crash.out_of_memory) from None
        except ray.exceptions.OutOfMemoryError:
            raise self.lose("was killed, because its node ran out of memory", True) from None
        except ray.exceptions.RayError as error:
            logger.error("%s worker %d: %s", self.role, self.rank, error)
            if isinstance(error, ray.exceptions.ActorUnavailableError):
                self._kill_process()
            raise self.lose("died") from None
        finally:
            answer.cancel()

    async def _seconds_without_progress(self) -> float:
        """Another process looks, because the worker's own is taken up by the call."""
        if self._progress_file:
            with suppress(TimeoutError, ray.exceptions.RayError):
                looking = self._on_its_node(_age).remote(self._progress_file)
                return float(await asyncio.wait_for(looking, _LOOKING))
        return math.inf

    def _kill_process(self) -> None:
        """Ray only asks a worker to exit, which one that is stopped cannot do."""
        if hasattr(self, "process"):
            self._on_its_node(_kill).remote(self.process.pid)

    def _on_its_node(self, task: Any) -> Any:
        there = NodeAffinitySchedulingStrategy(self.process.node, soft=False)
        return task.options(scheduling_strategy=there)


@ray.remote(num_cpus=0, max_retries=0)  # type: ignore[untyped-decorator]
def _age(path: str) -> float:
    return time.time() - Path(path).stat().st_mtime


@ray.remote(num_cpus=0, max_retries=0)  # type: ignore[untyped-decorator]
def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
