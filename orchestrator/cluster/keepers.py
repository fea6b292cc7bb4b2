"""Host memory that outlives a worker: files without a name, which an idle process holds open.

The kernel frees them when that process ends, and it ends with the job. So nothing has to be
cleaned up, however the run ends, and the size of /dev/shm does not matter.
"""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from actors.memfd import MemoryFile
from orchestrator.cluster.worker import Cluster, Worker, WorkerLost

_ANSWERING = 60.0  # Seconds


class Keeper:
    """The role of that process."""

    def __init__(self) -> None:
        self.available = psutil.virtual_memory().available
        """Bytes of the node's memory, before it held any."""
        self._files: dict[str, MemoryFile] = {}

    def file(self, name: str) -> Path:
        """A path for the processes of this node. Ask anew each time: a process id gets reused."""
        if name not in self._files:
            self._files[name] = MemoryFile(name)
        return self._files[name].path


class Keepers:
    """One on each node that needs it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_node: dict[str, Worker[Keeper]] = {}
        self._starting: dict[str, asyncio.Lock] = {}

    async def beside(self, worker: Worker[Any]) -> Worker[Keeper]:
        """A living one on that worker's node. If it is new, it holds nothing."""
        node = worker.process.node
        async with self._starting.setdefault(node, asyncio.Lock()):
            if keeper := self._by_node.get(node):
                with suppress(WorkerLost):
                    await keeper.ask(lambda _: None)
                    return keeper
            keeper = await self._cluster.spawn(worker.role, worker.rank, _ANSWERING)
            await keeper.prepare(Path(os.devnull), on_cpu=False)
            await keeper.ask(lambda host: host.start(Keeper))
            keeper.ready, self._by_node[node] = True, keeper
            return keeper

    def stop(self) -> None:
        while self._by_node:
            self._by_node.popitem()[1].kill()
