"""Waiting for several things at once."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def both(first: Awaitable[T], second: Awaitable[U]) -> tuple[T, U]:
    results: list[Any] = await together([first, second])
    return results[0], results[1]


def unattended(future: asyncio.Future[T]) -> asyncio.Future[T]:
    """It may be abandoned for another's failure, and then its own is of no interest."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


def succeeded(future: asyncio.Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
