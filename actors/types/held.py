"""Values that go from worker to worker by reference, without passing through the driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Held(ABC, Generic[T]):
    """Reading one raises DataLost if the node that held it has died."""

    __slots__ = ()

    @abstractmethod
    def get(self) -> T:
        """In a worker."""

    @abstractmethod
    async def fetch(self) -> T:
        """In the driver, which then holds a copy."""

    def then(self, function: Callable[..., U], *others: object) -> "Held[U]":
        """`function(value, *others)`, computed by whoever reads it. Others may be held too."""
        return _Derived(function, (self, *others))


class Here(Held[T]):
    """A value in this process. If a Ray worker returns one, it stays in that node's store."""

    __slots__ = ("_value",)

    def __init__(self, value: T) -> None:
        self._value = value

    def get(self) -> T:
        return self._value

    async def fetch(self) -> T:
        return self._value


class _Derived(Held[T]):
    __slots__ = ("_arguments", "_function")

    def __init__(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:  # Several times as fast as the default.
        return _Derived, (self._function, self._arguments)

    def get(self) -> T:
        return self._function(*(x.get() if isinstance(x, Held) else x for x in self._arguments))

    async def fetch(self) -> T:
        values = [await x.fetch() if isinstance(x, Held) else x for x in self._arguments]
        return self._function(*values)


def hold(values: Iterable[T]) -> list[Held[T]]:
    return [Here(value) for value in values]


def read(held: Iterable[Held[T]]) -> list[T]:
    return [each.get() for each in held]
