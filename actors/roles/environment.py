"""The environment: it plays many episodes at once, and asks the driver for the policy's turns."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from actors.environments import EnvironmentConfig
from actors.environments.exchange import Event, Order
from actors.environments.session import Session, opened

_Running = tuple[asyncio.AbstractEventLoop, Session, Callable[[], None]]


class Environment:
    """Its episodes go on between calls, so their event loop has a thread of its own."""

    def __init__(self, config: EnvironmentConfig) -> None:
        running = Future[_Running]()
        run = partial(asyncio.run, _run(config, running))
        self._thread = threading.Thread(target=run, name="episodes", daemon=True)
        self._thread.start()
        self._loop, self._session, stop = running.result()
        self._stop = weakref.finalize(self, stop)
        self._in_call = threading.Lock()

    def exchange(self, orders: Sequence[Order]) -> list[Event]:
        with self._in_call:
            if not self._stop.alive:
                return []
            exchange = self._session.exchange(orders)
            return asyncio.run_coroutine_threadsafe(exchange, self._loop).result()

    def close(self) -> None:
        """Close the environments of any episodes under way, and end their processes."""
        with self._in_call:
            self._stop()
        self._thread.join()


async def _run(config: EnvironmentConfig, running: Future[_Running]) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop() -> None:
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(stopping.set)

    try:
        async with opened(config) as session:
            running.set_result((loop, session, stop))
            await stopping.wait()
    except BaseException as error:
        if running.done():
            raise
        running.set_exception(error)
