"""A safetensors file of slices of fp32 tensors, which can be read and verified block by block.

docs/checkpoints.md describes the layout. A file of format 1 reads as slices that are whole tensors,
and has no checksums of its own. The driver imports this, so it needs no torch.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from actors import safetensors_header, storage
from actors.errors import Damaged
from actors.progress import report_progress
from actors.storage import Location

BLOCK = 2**18
"""Numbers under one checksum: 1 MiB. It is part of the format."""
_AT_ONCE = 8  # Blocks in one read or write.
_WIDTH, _DIGEST = 4, 8  # Bytes of a number, and of a block's checksum.
_TABLE = "__checksums__"


@dataclass(frozen=True, slots=True)
class Extent:
    """Which numbers of a tensor a slice holds, counted through the flattened tensor."""

    shape: tuple[int, ...]
    numbers: range


@dataclass(frozen=True, slots=True)
class Block:
    name: str
    numbers: range
    offset: int
    """Of its first byte in the file."""
    checksum: bytes | None

    @property
    def end(self) -> int:
        return self.offset + _WIDTH * len(self.numbers)


def write(
    file: Location, extents: Mapping[str, Extent], fetch: Callable[[str, range], bytes]
) -> str:
    """`fetch` gives the bytes of some of a tensor's numbers. Returns the checksum for `verify`."""
    header, table = _header(extents), bytearray()

    def content() -> Iterator[bytes]:
        table.clear()
        yield header
        for name, extent in extents.items():
            for first in range(0, len(extent.numbers), _AT_ONCE * BLOCK):
                data = fetch(name, extent.numbers[first : first + _AT_ONCE * BLOCK])
                for at in range(0, len(data), BLOCK * _WIDTH):
                    table.extend(xxh3_64_digest(memoryview(data)[at : at + BLOCK * _WIDTH]))
                yield data
        yield bytes(table)

    storage.write(file, content)
    return xxh3_128_hexdigest(header + table)


def verify(file: Location, checksum: str, blocks: bool = False) -> None:
    """Of format 2. Without `blocks` it reads only both ends, and readers verify what is between."""
    opened = SliceFile(file)
    if xxh3_128_hexdigest(opened.header + opened.table) != checksum:
        raise Damaged(f"{file} is damaged: its checksum does not match")
    if blocks:
        for request in opened.requests({name: e.numbers for name, e in opened.extents.items()}):
            opened.read(request)


class SliceFile:
    def __init__(self, file: Location) -> None:
        """Reads the header."""
        self.file = file
        self.header = safetensors_header.fetch(self._bytes)
        self.extents: dict[str, Extent] = {}
        self._places: dict[str, tuple[int, int]] = {}
        """Where each slice begins in the file, and its checksums in the table."""
        self._table_at: range | None = None
        try:
            self._parse(*safetensors_header.decode(self.header))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damaged(f"{file} is damaged: its header cannot be read") from None

    def _parse(self, tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
        slices = json.loads(metadata.get("slices", "{}"))
        blocks = 0
        for name, tensor in tensors.items():
            at = range(*(len(self.header) + offset for offset in tensor["data_offsets"]))
            if name == _TABLE:
                self._table_at = at
                continue
            start, shape = slices[name] if slices else (0, tensor["shape"])
            numbers = range(start, start + math.prod(tensor["shape"]))
            self.extents[name] = Extent(tuple(shape), numbers)
            self._places[name] = at.start, blocks * _DIGEST
            blocks += math.ceil(len(numbers) / BLOCK)

    @cached_property
    def table(self) -> bytes:
        """Every block's checksum. It ends the file, so reading it also proves the file's size."""
        if self._table_at is None:
            return b""
        table = self._bytes(self._table_at.start, len(self._table_at) + 1)
        if len(table) != len(self._table_at):
            raise Damaged(f"{self.file} is damaged: its size is not what its header says")
        return table

    def requests(self, wanted: Mapping[str, range]) -> Iterator[list[Block]]:
        """The blocks that hold any wanted number, in runs that one `read` can fetch."""
        run: list[Block] = []
        for block in self._blocks(wanted):
            fits = run and block.end - run[0].offset <= _AT_ONCE * BLOCK * _WIDTH
            if run and not (fits and block.offset == run[-1].end):
                yield run
                run = []
            run.append(block)
        if run:
            yield run

    def read(self, request: Sequence[Block]) -> list[memoryview]:
        """Each block's bytes, verified."""
        start = request[0].offset
        data = memoryview(self._bytes(start, request[-1].end - start))
        if len(data) != request[-1].end - start:
            raise Damaged(f"{self.file} is damaged: its size is not what its header says")
        found = [data[block.offset - start : block.end - start] for block in request]
        for block, content in zip(request, found, strict=True):
            if block.checksum not in (None, xxh3_64_digest(content)):
                raise Damaged(f"{self.file} is damaged: a checksum of {block.name} does not match")
        report_progress()
        return found

    def _blocks(self, wanted: Mapping[str, range]) -> Iterable[Block]:
        for name in sorted(wanted.keys() & self.extents.keys(), key=self._places.__getitem__):
            held = self.extents[name].numbers
            if not (needed := overlap(held, wanted[name])):
                continue
            offset, in_table = self._places[name]
            for index in range(held.index(needed[0]) // BLOCK, held.index(needed[-1]) // BLOCK + 1):
                at = in_table + index * _DIGEST
                checksum = None if self._table_at is None else self.table[at : at + _DIGEST]
                numbers = held[index * BLOCK : (index + 1) * BLOCK]
                yield Block(name, numbers, offset + index * BLOCK * _WIDTH, checksum)

    def _bytes(self, start: int, size: int) -> bytes:
        try:
            return storage.read(self.file, start, size)
        except FileNotFoundError:
            raise Damaged(f"{self.file} cannot be read: No such file or directory") from None


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _header(extents: Mapping[str, Extent]) -> bytes:
    slices = {name: [extent.numbers.start, extent.shape] for name, extent in extents.items()}
    tensors: dict[str, Any] = {}
    end = blocks = 0
    for name, extent in extents.items():
        count = len(extent.numbers)
        start, end = end, end + _WIDTH * count
        tensors[name] = {"dtype": "F32", "shape": [count], "data_offsets": [start, end]}
        blocks += math.ceil(count / BLOCK)
    offsets = [end, end + _DIGEST * blocks]
    tensors[_TABLE] = {"dtype": "U8", "shape": [blocks, _DIGEST], "data_offsets": offsets}
    return safetensors_header.encode(tensors, {"slices": json.dumps(slices)})
