"""Lends out processes that have a user's code loaded, and makes calls in them."""

import asyncio
import os
import resource
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar, TypeVarTuple, cast

from actors.environments.config import EnvironmentConfig
from actors.environments.episode import Episode
from actors.environments.failures import Failure, Overran, Raised
from actors.environments.processes import frames
from actors.environments.processes.child import INTERRUPT
from actors.environments.processes.launcher import Launcher
from actors.environments.processes.parent import CLOSING, kill_group
from actors.environments.users.code import Code
from actors.errors import InputError

C = TypeVar("C", bound=Code)
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_FORKING = 60.0  # Seconds
_FORKS_ASKED = 16  # At once. More would fill the socket, and block the event loop.


class Process(Generic[C]):
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, deadline: float
    ) -> None:
        self._writer = writer
        self._deadline = deadline
        self._pid: int | None = None
        self._reply = asyncio.Future[Any]()
        self._listening = asyncio.create_task(self._listen(reader))
        self._busy = False

    @classmethod
    async def at(cls, connection: socket.socket, deadline: float) -> "Process[C]":
        process = cls(*await asyncio.open_unix_connection(sock=connection), deadline)
        try:
            async with asyncio.timeout(_FORKING):  # `wait_for` can swallow a cancellation.
                process._pid = await process._reply
        except TimeoutError:
            raise Failure(f"no process started in {_FORKING:g} s") from None
        finally:
            if process._pid is None:
                process._writer.close()
        return process

    @property
    def idle(self) -> bool:
        """It lives, and its last call came to an end."""
        return not (self._busy or self._listening.done())

    async def call(self, method: Callable[[C, *Arguments], T], *arguments: *Arguments) -> T:
        try:
            async with asyncio.timeout(self._deadline):
                return await self.call_unhurried(method, *arguments)
        except TimeoutError:
            story = f"{method.__name__} was stopped at its deadline of {self._deadline:g} s"
            raise Overran(story) from None

    async def call_unhurried(
        self, method: Callable[[C, *Arguments], T], *arguments: *Arguments
    ) -> T:
        """The caller has to bound the wait."""
        if self._listening.done():
            raise Failure(self._listening.result())
        self._reply, self._busy = asyncio.Future(), True
        self._writer.write(frames.pack((method, arguments)))
        return cast(T, await self._reply)

    async def stop(self) -> None:
        """Let it close its environment, and end it with everything that it started."""
        if self._pid is None or self._listening.done():
            return
        with suppress(ProcessLookupError):
            os.kill(self._pid, INTERRUPT)
        try:
            await asyncio.wait([self._listening], timeout=min(self._deadline, CLOSING))
        finally:
            if not self._listening.done():
                kill_group(self._pid)

    async def _listen(self, reader: asyncio.StreamReader) -> str:
        """Returns how the process ended."""
        try:
            while (frame := await frames.read(reader))[0] != "ended":
                if not self._reply.done():
                    self._busy = False
                    if frame[0] == "raised":
                        self._reply.set_exception(Raised(frame[1]))
                    else:
                        self._reply.set_result(frame[1])
            story = f"its process {frame[1]}"
        except Exception:  # A process that dies as it writes leaves any bytes.
            story = "its process died"
        finally:
            self._writer.close()
        if not self._reply.done():
            self._reply.set_exception(Failure(story))
        return story


class Pool(Generic[C]):
    def __init__(self, code: type[C], config: EnvironmentConfig) -> None:
        self._code = code
        self._config = config
        self._launcher: Launcher | None = None
        self._idle: list[Process[C]] = []
        self._seats = asyncio.Semaphore(config.concurrency)
        self._forks = asyncio.Semaphore(_FORKS_ASKED)
        self._launching = asyncio.Lock()

    async def __aenter__(self) -> "Pool[C]":
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each process is a socket.
        try:
            await self._launched()
        except Failure as failure:
            keys, references = zip(*self._config.references(), strict=True)
            story = f"environment.{keys[0]}: cannot load {', '.join(references)}: {failure}"
            raise InputError(story) from None
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._launcher:
            await asyncio.to_thread(self._launcher.stop)

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[Process[C]]:
        """A process in which something went wrong is not lent again."""
        async with self._seats:
            process, sound = await self._take(), True
            try:
                yield process
            except Failure:
                sound = False
                raise
            finally:
                if sound and process.idle:
                    self._idle.append(process)
                else:
                    await process.stop()

    async def _take(self) -> Process[C]:
        async with self._forks:
            while self._idle:
                if (process := self._idle.pop()).idle:
                    return process
            return await Process.at((await self._launched()).fork(), self._config.deadline)

    async def _launched(self) -> Launcher:
        async with self._launching:
            if self._launcher and not self._launcher.alive:
                self._launcher.stop()
                self._launcher = None
            if self._launcher is None:
                self._launcher = await asyncio.to_thread(Launcher, self._code, self._config)
            return self._launcher


async def close(process: Process[C], episode: Episode) -> None:
    """A process that is still in a call closes its environment when it is stopped."""
    if not process.idle:
        return
    try:
        await process.call(Code.close)
    except Failure as failure:
        episode.counts["close_errors"] += 1
        episode.tell("close", f"environment: close failed, and the episode stands: {failure}")
        await process.stop()
