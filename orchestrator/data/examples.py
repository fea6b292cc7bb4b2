"""A collection of examples, and the order in which a run draws them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import compress
from typing import Any, Generic, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from actors.errors import InputError
from orchestrator.data.spool import Spool

T = TypeVar("T")
Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Pool:
    """Rows that go through their epochs together."""

    rows: Indices
    """[rows] Ascending indices into the spool."""
    weight: float


@dataclass(frozen=True, eq=False)
class Examples(Generic[T]):
    """Validated examples that stay on disk until they are asked for."""

    columns: tuple[str, ...]
    """Names of the other columns. A row that lacks one has it as None."""
    _key: str
    _spool: Spool
    _pools: Sequence[Pool]
    _build: Callable[[str, dict[str, Any]], T]
    _settings: str = ""
    """Those that change what the rows say."""

    def __len__(self) -> int:
        return sum(len(pool.rows) for pool in self._pools)

    def __iter__(self) -> Iterator[T]:
        """In file order, source after source."""
        kept = np.zeros(len(self._spool), bool)
        for pool in self._pools:
            kept[pool.rows] = True
        return (self._build(*entry) for entry in compress(self._spool, kept))

    def without(self, positions: Iterable[int]) -> "Examples[T]":
        """All but the examples at these positions of the iteration order."""
        kept = np.ones(len(self), bool)
        kept[np.fromiter(positions, np.int64)] = False
        return self._where(kept)

    def split(self, share: float, seed: int) -> "tuple[Examples[T], Examples[T]]":
        """(the rest, a random `share` held out). Neither is empty, given a share and two rows."""
        count = min(max(round(share * len(self)), 1), len(self) - 1) if share and self else 0
        held_out = np.zeros(len(self), bool)
        held_out[_generator(seed).choice(len(self), count, replace=False)] = True
        return self._where(~held_out), self._where(held_out)

    def batch(
        self, step: int, size: int, seed: int, shuffle: bool, cursor: int | None = None
    ) -> list[T]:
        """Those of `step`, from 1. `cursor` were drawn before it, or else `size` a step."""
        if not self:
            raise InputError(f"{self._key}: no rows are left to use")
        weights = [pool.weight for pool in self._pools]
        cursor = (step - 1) * size if cursor is None else cursor
        starts, stops = _apportion(cursor, weights), _apportion(cursor + size, weights)
        rows = []
        for number, (pool, start, stop) in enumerate(zip(self._pools, starts, stops, strict=True)):
            for draw in range(start, stop):
                epoch, place = divmod(draw, len(pool.rows))
                if shuffle:
                    place = _order(len(pool.rows), seed, number, epoch)[place]
                rows.append(int(pool.rows[place]))
        if shuffle and len(self._pools) > 1:
            _generator(seed, step).shuffle(rows)  # or a minibatch would hold one source
        return [self._build(*entry) for entry in self._spool.take(rows)]

    def fixed_sample(self, most: int) -> list[T]:
        """The same rows every time, whatever the run's seed."""
        return self.batch(1, min(most, len(self)), seed=0, shuffle=True)

    def digest(self) -> str:
        """Changes with the rows, their order, weights or wording, and not with a file's name."""
        digest = xxhash.xxh3_128((self._spool.digest + self._settings).encode())
        for pool in self._pools:
            digest.update(float(pool.weight).hex().encode() + pool.rows.tobytes())
        return digest.hexdigest()

    def _where(self, kept: NDArray[np.bool_]) -> "Examples[T]":
        masks = np.split(kept, np.cumsum([len(pool.rows) for pool in self._pools]))
        pools = zip(self._pools, masks, strict=False)
        return replace(
            self, _pools=[Pool(p.rows[mask], p.weight) for p, mask in pools if any(mask)]
        )


def _apportion(draws: int, weights: Sequence[float]) -> list[int]:
    """How many of a run's first `draws` come from each pool.

    Each pool takes its rounded share of what the earlier ones left. So no count ever falls as
    `draws` grows, which rounding all the shares at once cannot promise.
    """
    shares = [Fraction(weight) for weight in weights]
    counts = []
    for index, share in enumerate(shares):
        counts.append(int(draws * share / sum(shares[index:]) + Fraction(1, 2)))
        draws -= counts[-1]
    return counts


@lru_cache(maxsize=8)
def _order(length: int, seed: int, pool: int, epoch: int) -> Indices:
    return _generator(seed, pool, epoch, length).permutation(length)


def _generator(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=stream))
