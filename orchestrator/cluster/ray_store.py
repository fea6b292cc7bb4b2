"""Leaving the large parts of a call's result in Ray's object store.

A call has two return values. The driver reads the first, in which each `Held` has become a range
of the second, the parcel. The driver owns that, so it outlives the worker, though not its node.
One parcel for a whole call spares the driver an object for each sample.
"""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray import cloudpickle

from actors.errors import DataLost
from actors.types.held import Held, Source

Range = tuple[int, int]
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
        self._ranges: dict[Held[Any], Range] = {}

    def persistent_id(self, value: object) -> Range | None:
        if not isinstance(value, Held):
            return None
        if value not in self._ranges:
            start = self._parcel.tell()
            pickle.dump(value.get(), self._parcel, pickle.HIGHEST_PROTOCOL)
            self._ranges[value] = start, self._parcel.tell()
        return self._ranges[value]


class _Unpacker(pickle.Unpickler):
    def __init__(self, rest: bytes, parcel: "ray.ObjectRef[Parcel]") -> None:
        super().__init__(io.BytesIO(rest))
        self._source = _Stored(parcel)

    def persistent_load(self, place: Range) -> Held[Any]:
        return Held((self._source, place))


class _Stored(Source):
    def __init__(self, parcel: "ray.ObjectRef[Parcel]") -> None:
        self._parcel = parcel

    def get(self, place: Range) -> Any:
        return pickle.loads(self._mapped[slice(*place)].data)

    async def fetch(self, place: Range) -> Any:
        with _noticing_loss():
            return pickle.loads((await self._parcel)[slice(*place)].data)

    @cached_property
    def _mapped(self) -> Parcel:
        """Once for all the values that a call reads from it."""
        with _noticing_loss():
            parcel: Parcel = ray.get(self._parcel)
        return parcel


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.ObjectLostError as error:
        raise DataLost from error
