"""Read every row once, report the bad ones together, and keep the good ones on disk."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from actors.bridge.messages import BadMessage
from actors.errors import InputError
from actors.types.batches import Demonstration, Pair
from actors.types.transcript import Reply, Row
from orchestrator.config.data import SourcesConfig
from orchestrator.config.sources import Source, parse_sources
from orchestrator.data import shapes
from orchestrator.data.alpaca import from_alpaca
from orchestrator.data.examples import Examples, Pool
from orchestrator.data.fields import CONVERSATION_KEYS, Fields
from orchestrator.data.limits import Oversized, require_shallow
from orchestrator.data.prompting import Prompting
from orchestrator.data.reading import read_records
from orchestrator.data.records import BadRow, BadSource, fold
from orchestrator.data.spool import Spool, encode

T = TypeVar("T")

_SHOWN_ROWS = 12
_SHOWN_ALIKE = 4
_TO_SCORE = "the file to score"
_AS_IS = Prompting()
_REPLY_KEYS = (*shapes.RESPONSE_KEYS, *CONVERSATION_KEYS)
_OTHER_KEYS: dict[Any, Sequence[str]] = {
    shapes.as_prompt: (),
    shapes.as_demonstration: _REPLY_KEYS,
    shapes.as_pair: ("chosen", "rejected"),
    shapes.as_scored: ("prompt", *_REPLY_KEYS),
}
"""The columns that each shape reads beside the prompt's."""
_SHAPE_OF_STAGE: dict[str, Any] = {
    "train": shapes.as_prompt,
    "sft": shapes.as_demonstration,
    "rm": shapes.as_pair,
}
_FIRST_ROWS = 10_000
_Good = tuple[bytes, dict[str, Any]]
"""A row as it is stored, and its other columns."""


def load_prompts(
    source: Any, prompt_key: str = "prompt", key: str = "data.train", prompting: Prompting = _AS_IS
) -> Examples[Row]:
    """Prompts, as text or messages. `source` is the value of the setting called `key`."""
    return _load(source, _Reader(key, prompt_key, prompting, shapes.as_prompt))


def load_demonstrations(
    source: Any, prompt_key: str = "prompt", key: str = "data.train", prompting: Prompting = _AS_IS
) -> Examples[Demonstration]:
    """Prompts with a response, or conversations that end with one."""
    return _load(source, _Reader(key, prompt_key, prompting, shapes.as_demonstration))


def load_pairs(
    source: Any, prompt_key: str = "prompt", key: str = "data.train", prompting: Prompting = _AS_IS
) -> Examples[Pair]:
    """Preference pairs. Where a row has no prompt, it is the start that its sides share."""
    return _load(source, _Reader(key, prompt_key, prompting, shapes.as_pair))


def read_responses(
    path: str | os.PathLike[str], prompt_key: str = "prompt", prompting: Prompting = _AS_IS
) -> Examples[tuple[Row, Reply]]:
    """Rows to score. A response may be empty."""
    return _load(path, _Reader(_TO_SCORE, prompt_key, prompting, shapes.as_scored))


def refuse_oversized(data: SourcesConfig, stage: str) -> None:
    """A look at the first rows of local files, for before the seconds that a tokenizer takes."""
    for key, setting in (("data.train", data.train), ("data.eval", data.eval)):
        reader = _Reader(key, data.prompt_key, Prompting.of(data), _SHAPE_OF_STAGE[stage])
        sources = [] if setting is None else parse_sources(setting, key)
        for source, label in zip(sources, _labels(sources), strict=True):
            with suppress(BadSource, OSError):  # Loading will tell, beside any other problems.
                rows = (
                    reader.rows(source, label) if Path(source.path).expanduser().is_file() else ()
                )
                for name, found in islice(rows, _FIRST_ROWS):
                    if isinstance(found, Oversized):
                        raise InputError(f"{key}: {name}: {found}")


@dataclass(frozen=True)
class _Reader(Generic[T]):
    """What makes examples of the rows of the setting `key`."""

    key: str
    prompt_key: str
    prompting: Prompting
    shape: Callable[[Fields, Prompting], T]

    def rows(self, source: Source, label: str) -> Iterator[tuple[str, _Good | Exception]]:
        others = (*self.prompting.columns, *_OTHER_KEYS[self.shape], *source.rename)
        wanted = (self.prompt_key, "instruction", *others)
        for number, value in read_records(source, wanted, held_out=self.key.endswith("eval")):
            name = f"{label} row {number}"
            try:
                record = _as_record(value, self.prompt_key, source.rename)
                require_shallow(record)
                if not self.prompting.template:
                    record = from_alpaca(record, self.prompt_key, source.rename)
                encoded, (_, columns) = encode(record), self.example(name, record)
            except (BadRow, BadMessage) as problem:
                yield name, problem
            else:
                yield name, (encoded, columns)

    def example(self, name: str, record: dict[str, Any]) -> tuple[T, dict[str, Any]]:
        """With its other columns."""
        fields = Fields(record, name, self.prompt_key, self.key != _TO_SCORE)
        return self.shape(fields, self.prompting), fields.rest


class _BadRows:
    """Counts every bad row, and keeps a few of each kind to show."""

    def __init__(self) -> None:
        self.count = 0
        self._lines: list[str] = []
        self._alike: Counter[str] = Counter()

    def add(self, name: str, problem: str) -> None:
        self.count += 1
        if len(self._lines) < _SHOWN_ROWS and self._alike[problem] < _SHOWN_ALIKE:
            self._alike[problem] += 1
            self._lines.append(f"{name}: {problem}")

    def __str__(self) -> str:
        hidden = self.count - len(self._lines)
        lines = [*self._lines, f"and {hidden:,} more"] if hidden else self._lines
        rows = "1 row" if self.count == 1 else f"{self.count:,} rows"
        return "\n  ".join([f"{rows} cannot be used:", *lines])


def _load(setting: Any, reader: _Reader[T]) -> Examples[T]:
    key = reader.key
    sources = parse_sources(setting, key)
    bad = _BadRows()
    columns: dict[str, Any] = {}
    sizes: Counter[int] = Counter()

    def good_rows() -> Iterator[tuple[str, bytes]]:
        for index, (source, label) in enumerate(zip(sources, _labels(sources), strict=True)):
            try:
                for name, found in reader.rows(source, label):
                    sizes[index] += 1
                    if isinstance(found, Exception):
                        bad.add(name, str(found))
                    else:
                        columns.update(found[1])
                        yield name, found[0]
                if not sizes[index]:
                    raise BadSource("has no rows" + (f" in {source.split}" if source.split else ""))
            except BadSource as problem:
                raise InputError(f"{key}: {source.path} {problem}") from problem

    def build(name: str, record: dict[str, Any]) -> T:
        example, own = reader.example(name, record)
        for column in columns:
            own.setdefault(column, None)
        return example

    spool = Spool(good_rows())
    if bad.count:
        raise InputError(f"{key}: {bad}")
    pools = _pools(sources, list(sizes.values()))
    return Examples(tuple(columns), key, spool, pools, build, reader.prompting.wording)


def _labels(sources: Sequence[Source]) -> list[str]:
    """File names, or whole paths where two sources would otherwise be confused."""
    names = [Path(source.path).name for source in sources]
    if len(set(names)) < len(names):
        names = [source.path for source in sources]
    return [
        " ".join(filter(None, [name, source.subset, source.split]))
        for name, source in zip(names, sources, strict=True)
    ]


def _as_record(value: Any, prompt_key: str, rename: Mapping[str, str]) -> dict[str, Any]:
    if isinstance(value, BadRow):
        raise value
    if not isinstance(value, dict):
        return {prompt_key: value}
    if not rename:
        return value
    new_names = {fold(old): new for old, new in rename.items()}
    kept = {name: item for name, item in value.items() if fold(name) not in new_names}
    return kept | {new_names[fold(name)]: item for name, item in value.items() if name not in kept}


def _pools(sources: Sequence[Source], sizes: Sequence[int]) -> list[Pool]:
    """Sources with no weights are read as one. In a weighted mix each has its own epochs."""
    rows = np.arange(sum(sizes), dtype=np.int64)
    if all(source.weight is None for source in sources):
        return [Pool(rows, 1.0)]
    parts = np.split(rows, np.cumsum(sizes)[:-1])
    return [Pool(part, source.weight or 1.0) for part, source in zip(parts, sources, strict=True)]
