"""Parquet files, saved data sets and hub names, through `datasets`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from actors.bridge.messages import without_gaps
from orchestrator.config.sources import Source
from orchestrator.data.records import BadSource, Records

_BATCH_ROWS = 1024


def read_parquet(path: Path) -> Records:
    import datasets
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            yield from enumerate(_rows(features.decode_batch(b.to_pydict()) for b in batches), 1)
    except (pyarrow.ArrowException, ValueError, ImportError) as error:
        raise BadSource(f"cannot be read as Parquet: {error}") from error


@dataclass(frozen=True)
class Table:
    """A split that `datasets` loaded."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def rows(self, start: int = 0, stop: int | None = None) -> Records:
        part = self.dataset.with_format(None).select(range(len(self))[start:stop])
        return enumerate(_rows(part.iter(_BATCH_ROWS)), start + 1)


def load_saved(path: Path) -> dict[str, Table] | Table:
    with _quiet_datasets("cannot be read as a saved data set") as datasets:
        loaded = datasets.load_from_disk(str(path))
    return {k: Table(v) for k, v in loaded.items()} if isinstance(loaded, dict) else Table(loaded)


def load_repository(place: str, source: Source, failure: str) -> dict[str, Table]:
    with _quiet_datasets(failure) as datasets:
        loaded = datasets.load_dataset(
            place, source.subset, revision=source.revision, data_files=source.data_files
        )
    return {name: Table(split) for name, split in loaded.items()}


@contextmanager
def _quiet_datasets(failure: str) -> Iterator[Any]:
    """The `datasets` module, with no progress bars or log lines, and its errors explained."""
    import datasets

    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    try:
        yield datasets
    except Exception as error:  # Its errors share no base class.
        raise BadSource(f"{failure}: {error}") from error
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()


def _rows(batches: Iterable[dict[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        batch.pop("__index_level_0__", None)  # pandas' index
        for cell in chain.from_iterable(batch.values()):
            for turn in cell if isinstance(cell, list) else ():
                if isinstance(turn, dict) and "tool_calls" in turn:
                    turn["tool_calls"] = without_gaps(turn["tool_calls"])
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
