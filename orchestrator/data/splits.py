"""The rows that a source's `split` names, in the notation of `datasets`: `train[:10%]+test`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol

from orchestrator.data.records import BadSource, Records


class Split(Protocol):
    def __len__(self) -> int: ...

    def rows(self, start: int = 0, stop: int | None = None) -> Records: ...


@dataclass(frozen=True)
class Files:
    """A split that is the rows of local files, one file after the other."""

    paths: Sequence[Path]
    read: Callable[[Path], Records]
    named: bool = True
    """Whether a message must say which file it means."""

    def __len__(self) -> int:
        return sum(1 for _ in self._all())

    def rows(self, start: int = 0, stop: int | None = None) -> Records:
        return islice(self._all(), start, stop)

    def _all(self) -> Records:
        for path in self.paths:
            try:
                for number, row in self.read(path):
                    yield f"{number} of {path.name}" if self.named else number, row
            except BadSource as problem:
                raise BadSource(f"file {path} {problem}" if self.named else problem) from problem


def select(splits: Mapping[str, Split], spec: str | None, held_out: bool) -> Records:
    """Without a `spec`, rows that are `held_out` never come from `train`."""
    usual = ["validation", "test"] if held_out else ["train"]
    spec = spec or next((name for name in usual if name in splits), usual[0])
    if spec == "all" and spec not in splits:
        spec = "+".join(splits)
    for part in map(str.strip, spec.split("+")):
        name = part.partition("[")[0]
        if name not in splits:
            raise BadSource(
                f"has no split {name!r}. Write {{path: ..., split: ...}} with one of {list(splits)}"
            )
        bounds = () if part == name else _bounds(part, {name: len(splits[name])})
        yield from splits[name].rows(*bounds)


def _bounds(part: str, sizes: dict[str, int]) -> tuple[int, int | None]:
    from datasets import ReadInstruction

    try:
        (span,) = ReadInstruction.from_spec(part).to_absolute(sizes)
    except ValueError as error:
        reason, examples = str(error).rstrip("."), "train[:1000], train[-10%:] or train[:10%]+test"
        raise BadSource(f"has no slice {part!r}: {reason}. Write one such as {examples}") from error
    return span.from_ or 0, span.to
