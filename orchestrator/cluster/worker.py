"""The driver's handle on one worker, and what makes such handles.

A call is a function of the role, as in `worker.call(lambda critic: critic.values(batch))`. So mypy
checks it against the role's class, which the driver never imports. Ray sends the function along
with all that it mentions, so it should mention only its arguments, and not `self`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from actors.config import WorkersConfig
from actors.errors import RunError
from actors.work import Work
from orchestrator.cluster.host import Host
from orchestrator.plan.placement import Colocation, Node

R = TypeVar("R")
T = TypeVar("T")


class Process(NamedTuple):
    node: str
    host: str
    pid: int
    cores: int
    """Of the node."""
    memory: float = math.inf
    """Bytes that the node has for workers, if something other than its size limits them."""


class WorkerLost(RunError):
    """A worker died, hung or crashed. Another might succeed."""

    def __init__(
        self, role: str, message: str, out_of_memory: bool = False, phase: str = ""
    ) -> None:
        super().__init__(message)
        self.role = role
        self.out_of_memory = out_of_memory
        self.phase = phase


class Worker(ABC, Generic[R]):
    process: Process
    """Known after `prepare`."""

    def __init__(self, role: str, rank: int, gpus: Sequence[str]) -> None:
        self.role = role
        self.rank = rank
        self.gpus = gpus
        self.ready = False
        """Its role is loaded, and it has not failed since."""
        self.loss: WorkerLost | None = None
        """How it failed."""
        self.work = Work()
        """Done in its role's methods."""
        self.phase = "loading"
        """What it was last given to do."""

    async def call(
        self, method: Callable[[R], T], at_least: float = 0, concurrent: bool = False
    ) -> T:
        """It may go without progress for the role's `timeout`, and for `at_least` seconds.

        A `concurrent` call waits for one on another worker, so the two have to run at once.
        """
        result, work = await self.ask(partial(Host.timed, method=method), at_least, concurrent)
        self.work += work
        return result

    @abstractmethod
    async def ask(
        self, request: Callable[[Host[R]], T], at_least: float = 0, concurrent: bool = False
    ) -> T:
        """As `call`, of the host around the role."""

    @abstractmethod
    async def prepare(self, log: Path, on_cpu: bool) -> None:
        """Set the process up for a role, which computes `on_cpu` or does not."""

    @abstractmethod
    async def use_threads(self, threads: int) -> None: ...

    def kill(self) -> None:
        self.ready = False

    def lose(self, what: str, out_of_memory: bool = False) -> WorkerLost:
        self.kill()
        if out_of_memory:
            what = f"ran out of memory in its {self.phase} phase, and {what}"
        story = f"{self.role} worker {self.rank} {what}"
        self.loss = self.loss or WorkerLost(self.role, story, out_of_memory, self.phase)
        return self.loss


class Cluster(Protocol):
    """Where workers run."""

    colocations: list[Colocation]

    def nodes(self) -> list[Node]:
        """What is free on each, and how large its GPUs are."""

    def admit(self, role: str, config: WorkersConfig) -> None:
        """Add a role to the `colocations`."""

    async def reserve(self, workers: Mapping[str, int]) -> None:
        """Make room for roles of these sizes: for all of them, or none and an InputError."""

    def trim(self, workers: Mapping[str, int]) -> None:
        """Give back the room that these sizes do not need."""

    async def spawn(self, role: str, rank: int, timeout: float) -> Worker[Any]: ...

    def run(self, driver: Coroutine[Any, Any, T]) -> T:
        """Run the driver's event loop."""
