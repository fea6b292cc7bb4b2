"""Colocated roles, which share cores or GPUs, work one at a time, in the order that they ask."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol


class Holder(Protocol):
    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


class DeviceLock:
    def __init__(self, offloads: bool = False) -> None:
        """If it `offloads`, only the last role to hold it has memory on the device."""
        self.offloads = offloads
        self._lock = asyncio.Lock()
        self._resident: Holder | None = None

    @asynccontextmanager
    async def held_by(self, holder: Holder) -> AsyncIterator[None]:
        async with self._lock:
            if self.offloads and self._resident is not holder:
                if self._resident:
                    await self._resident.sleep()
                self._resident = holder
                await holder.wake()
            yield
