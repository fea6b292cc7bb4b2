"""What the clients of all roles that train have in common."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from actors.storage import Location
from actors.training.export import Export, export_checkpoint
from actors.types.batches import Update
from orchestrator.algorithm.minibatches import Minibatch
from orchestrator.cluster.trainers import Rollback, TrainerGroup
from orchestrator.cluster.worker import WorkerLost

if TYPE_CHECKING:
    from actors.training.trainer import Trainer

R = TypeVar("R", bound="Trainer")
E = TypeVar("E")
A = TypeVar("A")
T = TypeVar("T")

_WRITING = 3600.0  # Seconds


@dataclass(frozen=True)
class Trained(Generic[T]):
    metrics: Mapping[str, float] = field(default_factory=dict)
    outputs: Sequence[T] = ()
    """For each example, from the first forward pass that saw it."""

    def named(self, prefix: str, **more: float) -> Self:
        return replace(self, metrics={prefix + k: v for k, v in {**self.metrics, **more}.items()})


class TrainerClient(ABC, Generic[R, E]):
    """Of a role R that trains on examples of type E."""

    def __init__(self, group: TrainerGroup[R]) -> None:
        self.group = group
        self.updates = 0
        """Optimizer steps that are known to have ended since `restore`."""
        self.updates_begun = 0
        self.after_updates: Callable[[], Awaitable[None]] | None = None
        """Awaited after a step's last update, in the same turn."""

    async def start(self) -> None:
        """Start any workers that are missing."""
        self.updates = 0
        try:
            await self.group.start()
        except WorkerLost as loss:
            raise Rollback(loss) from None

    async def restore(self, folder: Location | None, counters: dict[str, Any]) -> None:
        """`start`, and load the checkpoint in `folder`, if given."""
        await self.start()
        if folder:
            async with self.group.turn("load"):
                await self.group.each(lambda trainer: trainer.load(folder, counters))

    async def save(self, folder: Location) -> dict[str, Any]:
        """Returns at once. The ranks write the state as it is now, whatever comes next."""
        async with self.group.turn("save"):
            return (await self.group.each(lambda trainer: trainer.save(folder)))[0]

    async def flush(self) -> None:
        """Wait until the ranks have written it, or have failed to."""
        await self.group.scatter(
            lambda trainer, _: trainer.flush(), range(self.group.size), _WRITING
        )

    async def saved(self) -> dict[str, str] | None:
        """The checksums of the files of the last `save`, once all are written."""
        ranks = await self.group.each(lambda trainer: trainer.saved())
        written = [files for files in ranks if files is not None]
        return {k: v for each in written for k, v in each.items()} if written == ranks else None

    async def backup_sizes(self) -> list[int]:
        """In bytes, by rank. The caller holds the turn."""
        return await self.group.each(lambda trainer: trainer.backup_size())

    async def back_up(self, files: Sequence[Path]) -> None:
        """Each rank, to its own file. The caller holds the turn."""
        await self.group.scatter(lambda trainer, file: trainer.back_up(file), files)

    async def restore_backup(self, files: Sequence[Path]) -> None:
        async with self.group.turn("load"):
            await self.group.scatter(lambda trainer, file: trainer.restore_backup(file), files)

    async def stands_at(self, updates: int) -> bool:
        """Whether no rank has gone further. An update that was abandoned may still have ended."""
        return set(await self.group.each(lambda trainer: trainer.updates)) == {updates}

    async def export(self, export: Export, folder: Location) -> None:
        """On a worker, since the driver holds no weights."""
        await self.group.scatter(lambda _, to: export_checkpoint(export, to), [folder], _WRITING)

    @abstractmethod
    def _shares(self, examples: Sequence[E]) -> list[list[int]]:
        """The indices for each rank. A rank with none takes part all the same."""

    async def _map(
        self,
        method: Callable[[R, A], list[T]],
        examples: Sequence[E],
        send: Callable[[list[E]], A],
    ) -> list[T]:
        """One result for each example. `send` makes a rank's argument of its share."""
        shares = self._shares(examples)
        found = await self.group.scatter(method, [send([examples[i] for i in s]) for s in shares])
        results = dict(zip(chain(*shares), chain(*found), strict=True))
        return [results[index] for index in range(len(examples))]

    async def _train(
        self,
        update: Callable[[R, A], Update[T]],
        examples: Sequence[E],
        minibatches: Sequence[Minibatch],
        send: Callable[[list[E], list[float]], A],
    ) -> Trained[T]:
        steps: list[list[Update[T]]] = []
        outputs: dict[int, T] = {}
        for minibatch in minibatches:
            indices = list(minibatch)
            shares = [[indices[i] for i in s] for s in self._shares([examples[i] for i in indices])]
            batches = [send([examples[i] for i in s], [minibatch[i] for i in s]) for s in shares]
            self.updates_begun += 1
            steps.append(await self.group.scatter(update, batches))
            self.updates += 1
            found = chain(*(each.outputs for each in steps[-1]))
            outputs = dict(zip(chain(*shares), found, strict=True)) | outputs
        if self.after_updates:
            await self.after_updates()
        return Trained(_means(steps), [outputs[index] for index in sorted(outputs)])


def _means(steps: Sequence[Sequence[Update[Any]]]) -> dict[str, float]:
    """From each rank's account of each optimizer step, to means over the steps."""
    metrics: defaultdict[str, float] = defaultdict(float)
    for update in chain(*steps):
        for name, part in update.sums.items():
            metrics[name] += part / len(steps)
    norms = [ranks[0].grad_norm for ranks in steps if math.isfinite(ranks[0].grad_norm)]
    if norms:
        metrics["grad_norm"] = fmean(norms)
    if len(norms) < len(steps):
        metrics["skipped_updates"] = len(steps) - len(norms)
    return dict(metrics)
