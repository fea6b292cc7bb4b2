"""Rows on disk, so that the driver's memory does not grow with the data."""

import json
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import xxhash

from orchestrator.data.records import BadRow

_BATCH_ROWS = 4096
_ROWS_MAPPED_AT_ONCE = 32

Entry = tuple[str, dict[str, Any]]
"""A row's name and its values."""


def encode(record: dict[str, Any]) -> bytes:
    """As JSON, so that each row keeps its own types where an Arrow column would force one."""
    try:
        return _ENCODER.encode(record).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 12, 0) : error.end + 12][:40]
        raise BadRow(f"is not valid Unicode near {near!r}. Save the file as UTF-8") from error


def _as_text(value: Any) -> str:
    """Parquet's dates, decimals and byte strings."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_text)


class Spool:
    """A temporary Arrow file of named rows. Unlinked once written, it ends with the process."""

    def __init__(self, rows: Iterable[tuple[str, bytes]]) -> None:
        import pyarrow as pa

        schema = pa.schema({"name": pa.string(), "record": pa.large_binary()})
        content = xxhash.xxh3_128()
        self._length = 0
        rows = iter(rows)
        with tempfile.NamedTemporaryFile(prefix="parley-", suffix=".arrow") as file:
            with pa.ipc.new_stream(file.name, schema) as writer:
                while batch := list(islice(rows, _BATCH_ROWS)):
                    names, records = zip(*batch, strict=True)
                    writer.write_batch(pa.record_batch([names, records], schema=schema))
                    content.update(b"".join(records))
                    self._length += len(batch)
            self._file = pa.OSFile(file.name)
            self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.digest = content.hexdigest()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Entry]:
        """Read, not mapped: a pass over the map would make the whole file resident."""
        import pyarrow as pa

        for batch in pa.ipc.open_stream(self._file.get_stream(0, self._file.size())):
            yield from _entries(batch.to_pydict())

    def take(self, indices: list[int]) -> list[Entry]:
        entries: list[Entry] = []
        for start in range(0, len(indices), _ROWS_MAPPED_AT_ONCE):
            entries += _entries(self._dataset[indices[start : start + _ROWS_MAPPED_AT_ONCE]])
            # Each read maps its neighbours too, and soon the whole file would count as ours.
            self._mapped.madvise(mmap.MADV_DONTNEED)
        return entries

    @cached_property
    def _dataset(self) -> Any:
        import datasets
        import pyarrow as pa

        batches = []
        for batch in pa.ipc.open_stream(pa.py_buffer(self._mapped)):
            batches.append(batch)
            self._mapped.madvise(mmap.MADV_DONTNEED)
        return datasets.Dataset(pa.Table.from_batches(batches), fingerprint=self.digest)


def _entries(batch: dict[str, list[Any]]) -> Iterator[Entry]:
    return zip(batch["name"], map(json.loads, batch["record"]), strict=True)
