"""What every kind needs in order to call a user's code, plain or async."""

import asyncio
import inspect
import random
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy.random

from actors.environments.config import EnvironmentConfig
from actors.rewards.rules.signatures import ResultError
from actors.types.score import as_number

_CANCELLING = 1.0  # Seconds


class Interrupted(KeyboardInterrupt):
    """The worker wants this process to end. asyncio passes on only this kind at once."""


class Code:
    """It is made before the fork, and its methods are called after."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self.config = config
        self.closing: Callable[[], Any] | None = None
        """The `close` of the environment that is open."""
        self._loop: asyncio.AbstractEventLoop | None = None

    def settle(self, result: Any) -> Any:
        """Await it if need be. Plain code runs outside the loop, so it may start one of its own."""
        if not inspect.isawaitable(result):
            return result
        # One loop for good, since the code may keep a client that is bound to it.
        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(result)

    def wait_for(self, connection: socket.socket) -> None:
        """Keep the code's background tasks going until the next call comes."""
        if (loop := self._loop) and asyncio.all_tasks(loop):
            readable = asyncio.Event()
            loop.add_reader(connection, readable.set)
            try:
                self.settle(readable.wait())
            finally:
                loop.remove_reader(connection)

    def cancel_tasks(self) -> None:
        if self._loop and (tasks := asyncio.all_tasks(self._loop)):
            for task in tasks:
                task.cancel()
            self.settle(asyncio.wait(tasks, timeout=_CANCELLING))

    def close(self) -> None:
        closing, self.closing = self.closing, None
        if closing:
            self.settle(closing())


def seed_globals(seed: int) -> None:
    """Whatever the process played before, the global generators now depend on the seed alone."""
    random.seed(seed)
    numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def call_with(
    function: Callable[..., Any], offered: Mapping[str, Any], if_named: Mapping[str, Any]
) -> Any:
    """With the keywords that it takes. `**columns` does not take those of `if_named`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    keywords = {key: value for key, value in offered.items() if takes_all or key in parameters}
    names = ", ".join(map(str, {**if_named, **offered}))
    with explaining_arguments(function, f"The arguments and columns on offer are {names}"):
        return function(**{key: if_named[key] for key in if_named.keys() & parameters} | keywords)


@contextmanager
def explaining_arguments(function: Callable[..., Any], advice: str) -> Iterator[None]:
    """The call is tried first, since a decorator may fill what the signature asks for."""
    try:
        yield
    except TypeError as error:
        name = getattr(function, "__name__", "the function")
        called = "__init__" if inspect.isclass(function) else name
        if not (lacking := re.search(rf"\b{re.escape(called)}\(\) missing .*: (.+)", str(error))):
            raise
        parameters = inspect.signature(function).parameters
        if not set(re.findall(r"'(\w+)'", lacking[1])) <= parameters.keys():
            raise  # It is about another function of that name.
        raise ResultError(f"{name} needs {lacking[1]}, and got no such value. {advice}") from None


def as_reward(found: Any, origin: str) -> float:
    if (reward := as_number(found)) is None:
        raise ResultError(f"{origin} gave the reward {found!r:.80}, not a finite number")
    return reward
