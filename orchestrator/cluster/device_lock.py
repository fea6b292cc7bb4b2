"""Roles that share cores or GPUs work one at a time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol


class Tenant(Protocol):
    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


class Turn:
    def __init__(self, evicts: bool = False) -> None:
        """With `evicts`, only the role whose turn it is may hold memory on the device."""
        self.evicts = evicts
        self._lock = asyncio.Lock()
        self._resident: Tenant | None = None

    @asynccontextmanager
    async def taken_by(self, tenant: Tenant) -> AsyncIterator[None]:
        async with self._lock:
            if self.evicts and self._resident is not tenant:
                if self._resident:
                    await self._resident.sleep()
                self._resident = tenant
                await tenant.wake()
            yield
