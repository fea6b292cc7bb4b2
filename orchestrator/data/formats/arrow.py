"""Parquet files, saved data sets and hub names, through `datasets`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.data.records import BadSource, Records
from orchestrator.data.sources import Source

_BATCH_ROWS = 1024


def read_parquet(path: Path) -> Records:
    import datasets
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            yield from _rows(features.decode_batch(batch.to_pydict()) for batch in batches)
    except (pyarrow.ArrowException, ValueError, ImportError) as error:
        raise BadSource(f"cannot be read as Parquet: {error}") from error


def read_saved(path: Path, source: Source, held_out: bool) -> Records:
    if not any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        raise BadSource("is a folder that `save_to_disk` did not write. List the files in it")
    with _quiet_datasets("cannot be read as a saved data set") as datasets:
        loaded = datasets.load_from_disk(str(path))
    return _read_split(loaded, source.split, held_out)


def read_hub(source: Source, held_out: bool) -> Records:
    with _quiet_datasets("is not a local path, and did not load from the hub") as datasets:
        loaded = datasets.load_dataset(source.path, source.subset)
    return _read_split(loaded, source.split, held_out)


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


def _read_split(loaded: Any, split: str | None, held_out: bool) -> Records:
    if isinstance(loaded, dict):
        usual = ["validation", "test"] if held_out else ["train"]
        found = [name for name in ([split] if split else usual) if name in loaded]
        if not found:
            raise BadSource(
                f"has no split {split or usual[0]!r}. "
                f"Write {{path: ..., split: ...}} with one of {list(loaded)}"
            )
        loaded = loaded[found[0]]
    elif split:
        raise BadSource("was saved without splits. Remove `split`")
    return _rows(loaded.with_format(None).iter(_BATCH_ROWS))


def _rows(batches: Iterable[dict[str, list[Any]]]) -> Records:
    number = 0
    for batch in batches:
        batch.pop("__index_level_0__", None)  # pandas' index
        for values in zip(*batch.values(), strict=True):
            number += 1
            yield number, dict(zip(batch, values, strict=True))
