"""Calls that run side by side, and something that needs them all to stand still."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Gate:
    def __init__(self) -> None:
        self._closed, self._inside = False, 0
        self._opened, self._emptied = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def passed(self, may: Callable[[], bool]) -> AsyncIterator[None]:
        """`may` is asked again each time that the gate opens."""
        while self._closed or not may():
            self._opened.clear()
            await self._opened.wait()
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            self._emptied.set()

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        self._closed = True
        try:
            while self._inside:
                self._emptied.clear()
                await self._emptied.wait()
            yield
        finally:
            self._closed = False
            self._opened.set()
