"""Leaving the large parts of a call's result in Ray's object store.

A call has two return values. The driver reads the first, in which each `Here` has become a range
of the second, the parcel. The driver owns that, so it outlives the worker, though not its node.
One parcel for a whole call spares the driver an object for each sample.
"""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import ray
from numpy.typing import NDArray
from ray import cloudpickle

from actors.errors import DataLost
from actors.types.held import Held, Here

T = TypeVar("T")
Parcel = NDArray[np.uint8]
"""An array, since Ray maps those from its store without a copy."""


def pack(result: object) -> tuple[bytes, Parcel | None]:
    """In the worker."""
    rest, parcel = io.BytesIO(), io.BytesIO()
    _Packer(rest, parcel).dump(result)
    return rest.getvalue(), np.frombuffer(parcel.getbuffer(), np.uint8) if parcel.tell() else None


def unpack(rest: bytes, parcel: "ray.ObjectRef[Parcel]") -> Any:
    """In the driver."""
    return _Unpacker(rest, parcel).load()


class _Packer(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, rest: io.BytesIO, parcel: io.BytesIO) -> None:
        super().__init__(rest)
        self._parcel = parcel
        self._ranges: dict[Here[Any], tuple[int, int]] = {}

    def persistent_id(self, value: object) -> tuple[int, int] | None:
        if not isinstance(value, Here):
            return None
        if value not in self._ranges:
            start = self._parcel.tell()
            pickle.dump(value.get(), self._parcel, pickle.HIGHEST_PROTOCOL)
            self._ranges[value] = start, self._parcel.tell()
        return self._ranges[value]


class _Unpacker(pickle.Unpickler):
    def __init__(self, rest: bytes, parcel: "ray.ObjectRef[Parcel]") -> None:
        super().__init__(io.BytesIO(rest))
        self._parcel = parcel

    def persistent_load(self, where: tuple[int, int]) -> Held[Any]:
        return _Stored(self._parcel, *where)


class _Stored(Held[T]):
    __slots__ = ("_parcel", "_start", "_stop")

    def __init__(self, parcel: "ray.ObjectRef[Parcel]", start: int, stop: int) -> None:
        self._parcel, self._start, self._stop = parcel, start, stop

    def __reduce__(self) -> tuple[Any, ...]:  # Several times as fast as the default.
        return _Stored, (self._parcel, self._start, self._stop)

    def get(self) -> T:
        with _noticing_loss():
            return self._from(ray.get(self._parcel))

    async def fetch(self) -> T:
        with _noticing_loss():
            return self._from(await self._parcel)

    def _from(self, parcel: Parcel) -> T:
        value: T = pickle.loads(parcel[self._start : self._stop].data)
        return value


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.ObjectLostError as error:
        raise DataLost from error
