"""A trainer's state in a checkpoint: slices of tensors, under their parameters' names.

A rank writes the slices that it owns, and reads those that it needs out of whichever files hold
them. So any number of ranks, at any ZeRO stage, can read what any other wrote.
"""

import fnmatch
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from actors import storage
from actors.errors import Damaged
from actors.models.deferred import defer, is_deferred
from actors.storage import Location
from actors.training import slice_file
from actors.training.slice_file import Block, Extent, SliceFile, overlap

WEIGHTS = "weights"
MOMENTS = ("exp_avg", "exp_avg_sq")
STANDARDIZER = "standardizer"
"""The part that holds the statistics of a head's input, if it has any."""

_READERS = 4  # On an object store, each read waits for the network.


@dataclass(frozen=True)
class Slice:
    """Consecutive numbers of a flattened tensor."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: int
    values: Tensor
    """[numbers] A view of where they are kept, on any device."""

    @classmethod
    def whole(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), 0, tensor.detach().view(-1))

    @property
    def numbers(self) -> range:
        return range(self.start, self.start + len(self.values))

    def within(self, numbers: range) -> Self:
        """Some of its own numbers."""
        values = self.values[numbers.start - self.start : numbers.stop - self.start]
        return replace(self, start=numbers.start, values=values)

    def share(self, rank: int, ranks: int) -> Self:
        size = math.ceil(len(self.values) / ranks)
        return self.within(self.numbers[rank * size : (rank + 1) * size])


class PendingSave:
    """A rank's slices at one moment, by part and name. They are copied only if they must be."""

    def __init__(self, parts: dict[str, dict[str, Slice]]) -> None:
        self._parts = parts
        self._detached = False
        self._lock = threading.Lock()

    def detach(self) -> None:
        """Copy the parts that are not yet written to the host, because the state will change."""
        with self._lock:
            if not self._detached:
                for slices in self._parts.values():
                    for name, live in slices.items():
                        slices[name] = replace(live, values=live.values.to("cpu", copy=True))
            self._detached = True

    def write(self, folder: Location, rank: int) -> dict[str, str]:
        """Move each part into a file, from any thread. Returns each file's checksum by name."""
        checksums = {}
        try:
            for part in list(self._parts):
                name = f"{part}-{rank:05}.safetensors"
                extents = {k: Extent(s.shape, s.numbers) for k, s in self._parts[part].items()}
                fetch = partial(self._fetch, part)
                checksums[name] = slice_file.write(folder / name, extents, fetch)
                with self._lock:
                    del self._parts[part]
        finally:
            self._parts = {}
        return checksums

    def _fetch(self, part: str, name: str, numbers: range) -> bytes:
        with self._lock:
            values = self._parts[part][name].within(numbers).values
            return values.to("cpu", torch.float32).numpy().tobytes()


class Part(Mapping[str, Tensor]):
    """The tensors of one part, from the files of all ranks. Nothing is read until it is wanted."""

    def __init__(
        self, folder: Location, part: str, rename: Callable[[str], str | None] = lambda name: name
    ) -> None:
        """`rename` gives a saved tensor's name in the model, or None to leave it out."""
        self._where = folder / f"{part}-*.safetensors"
        names = fnmatch.filter(storage.names(folder), self._where.name)
        with ThreadPoolExecutor(_READERS) as readers:
            self._files = list(readers.map(SliceFile, [folder / name for name in names]))
        shapes = {key: e.shape for file in self._files for key, e in file.extents.items()}
        self._saved_as = {name: key for key in shapes if (name := rename(key))}
        self._shapes = {name: shapes[key] for name, key in self._saved_as.items()}

    def mismatches(self, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        """The names that only one side has, or that have another shape here."""
        wanted = {(name, tuple(shape)) for name, shape in shapes.items()}
        return sorted({name for name, _ in wanted ^ self._shapes.items()})

    def fill(self, slices: Mapping[str, Slice]) -> None:
        """Read into these, in their own precision."""
        for name, wanted in slices.items():
            self._require(name, wanted.numbers)
        targets = {self._saved_as[name]: wanted for name, wanted in slices.items()}
        numbers = {key: wanted.numbers for key, wanted in targets.items()}

        def read(file: SliceFile, request: list[Block]) -> None:
            for block, data in zip(request, file.read(request), strict=True):
                values = torch.from_numpy(np.frombuffer(data, np.float32).copy())
                target = targets[block.name]
                found = Slice(target.shape, block.numbers.start, values)
                both = overlap(found.numbers, target.numbers)
                target.within(both).values.copy_(found.within(both).values)

        work = [(file, request) for file in self._files for request in file.requests(numbers)]
        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(lambda each: read(*each), work))

    def assign(self, parameters: Mapping[str, Tensor]) -> None:
        """Give these unsharded parameters their saved numbers. Deferred ones stay deferred."""
        self.fill({name: Slice.whole(p) for name, p in parameters.items() if not is_deferred(p)})
        for name, parameter in parameters.items():
            if is_deferred(parameter):
                defer(parameter, partial(self._whole, name, parameter.dtype))

    def _whole(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(self._shapes[name], dtype=dtype)
        self.fill({name: Slice.whole(tensor)})
        return tensor

    def _require(self, name: str, numbers: range) -> None:
        key = self._saved_as.get(name, "")
        held = [file.extents[key].numbers for file in self._files if key in file.extents]
        if not held or sum(len(overlap(each, numbers)) for each in held) != len(numbers):
            raise Damaged(f"{self._where} does not hold all of {name}: a file is missing")

    def __getitem__(self, name: str) -> Tensor:
        return self._whole(name, torch.float32)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
