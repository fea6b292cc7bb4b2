"""Values that go from worker to worker by reference, without passing through the driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")

Recipe = tuple[Any, ...]
"""(None, a value), (a `Source`, a place in it) or (a function, the recipes of its arguments).

Plain tuples pickle fifteen times as fast as objects, and a step sends hundreds of thousands.
"""


class Source(ABC):
    """Where values lie. Reading raises DataLost if its node has died."""

    @abstractmethod
    def get(self, place: Any) -> Any: ...

    @abstractmethod
    async def fetch(self, place: Any) -> Any: ...


class Held(Generic[T]):
    """If a Ray worker returns one, the value stays in that node's object store."""

    __slots__ = ("_recipe",)

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (self._recipe,)

    @staticmethod
    def of(value: U) -> "Held[U]":
        return Held((None, value))

    @staticmethod
    def all(parts: "Iterable[Held[U]]") -> "Held[list[U]]":
        return Held((_listed, [each._recipe for each in parts]))

    def then(self, function: Callable[..., U], *others: object) -> "Held[U]":
        """`function(value, *others)`, computed by whoever reads it. Others may be held too."""
        recipes = [x._recipe if isinstance(x, Held) else (None, x) for x in others]
        return Held((function, (self._recipe, *recipes)))

    def get(self) -> T:
        """In a worker."""
        value: T = _get(*self._recipe)
        return value

    async def fetch(self) -> T:
        """In the driver, which then has a copy."""
        value: T = await _fetch(*self._recipe)
        return value


def hold(values: Iterable[T]) -> list[Held[T]]:
    return list(map(Held.of, values))


def _listed(*values: T) -> list[T]:
    return list(values)


def _get(how: Any, what: Any) -> Any:
    if isinstance(how, Source):
        return how.get(what)
    return how(*[_get(*each) for each in what]) if how else what


async def _fetch(how: Any, what: Any) -> Any:
    if isinstance(how, Source):
        return await how.fetch(what)
    return how(*[await _fetch(*each) for each in what]) if how else what
