"""What every file format is read into, before anything knows what the rows mean."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any


class BadRow(Exception):
    """What is wrong with one row. Readers yield it in the row's place, and go on."""


class BadSource(Exception):
    """What is wrong with a whole source, and the fix."""


Records = Iterator[tuple[int | str, Any]]
"""Each row's number, as an editor or spreadsheet shows it, and its value or a BadRow.

Among `data_files` the number names its file too: "3 of b.csv".
"""


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """The plain spelling of a column's name: " Ground Truth" is "ground_truth"."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def names_any(names: Iterable[str], wanted: Iterable[str]) -> bool:
    """Whether one of `names` is a wanted column, however it is spelled."""
    return not set(map(fold, names)).isdisjoint(map(fold, wanted))
