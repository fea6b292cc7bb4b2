"""In-memory checkpoints: the last step's state, kept on the trainers' own nodes.

Each rank has two files and writes to them in turn, so the last whole backup stays whole until the
next one is. A trainer writes at the end of its update, while it still holds its devices.
"""

import asyncio
import copy
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from actors.errors import Damaged, RunError
from orchestrator.checkpoint.best import Best
from orchestrator.clients.trainer import TrainerClient
from orchestrator.cluster.keepers import Keeper, Keepers
from orchestrator.cluster.tasks import together, unattended
from orchestrator.cluster.trainers import Rollback
from orchestrator.cluster.worker import Worker, WorkerLost
from orchestrator.config.schema import InMemory
from orchestrator.plan.host import BACKUP_SHARE
from orchestrator.stages.stage import Stage
from orchestrator.telemetry.journal import Journal

Trainer = TrainerClient[Any, Any]

# The limits of `auto`.
_OF_AVAILABLE = 1 / 2
_OF_TIME = 1 / 10
_NEGLIGIBLE = 0.1  # Seconds


@dataclass(frozen=True)
class _Copy:
    """Of one trainer's state."""

    keepers: Sequence[Worker[Keeper]]
    """By rank."""
    side: int
    """Which of each rank's two files."""

    async def files(self, role: str) -> list[Path]:
        async def find(rank: int, keeper: Worker[Keeper]) -> Path:
            name = f"{role}-{rank}-{self.side}"
            return await keeper.call(lambda own: own.file(name))

        return await together(map(find, range(len(self.keepers)), self.keepers))


@dataclass(frozen=True)
class Backup:
    step: int
    state: Mapping[str, Any]
    best: Best | None
    copies: Mapping[Trainer, _Copy]


class Backups:
    def __init__(self, wanted: InMemory, stage: Stage, keepers: Keepers, journal: Journal) -> None:
        self.latest: Backup | None = None
        self._wanted = wanted
        self._stage = stage
        self._keepers = keepers
        self._journal = journal
        self._copies: dict[Trainer, tuple[int, _Copy]] = {}
        """Each one's newest, and how many updates it had begun by then."""
        self._committing: asyncio.Future[None] | None = None
        self._bytes: dict[Trainer, Counter[str]] = {}
        """By node."""
        self._seconds = 0.0
        """That writing has taken since the last backup."""
        self._not_before = 0.0
        for trainer in stage.trainers:
            trainer.after_updates = partial(self._write, trainer)

    async def take(self, step: int, best: Best | None) -> None:
        """At the end of a step, if one is due. The stage's state may join it in the background."""
        for trainer in self._stage.trainers:
            if self._due and not self._is_copied(trainer):  # It had nothing to train on.
                async with trainer.group.turn("save"):
                    await self._write(trainer)
        if self._wanted == "never":
            self.clear()
        elif self._due and all(map(self._is_copied, self._stage.trainers)):
            if self._wanted == "auto" and self._seconds > _NEGLIGIBLE:
                self._not_before = time.monotonic() + self._seconds / _OF_TIME
            self._seconds, copies = 0.0, {each: own for each, (_, own) in self._copies.items()}
            committing = self._commit(step, copy.deepcopy(best), copies)
            self._committing = unattended(asyncio.create_task(committing))

    async def _commit(self, step: int, best: Best | None, copies: Mapping[Trainer, _Copy]) -> None:
        """Running ahead, the state waits for the next step's samples, as that step does."""
        self.latest = Backup(step, await self._stage.state(), best, copies)

    def abandon(self) -> None:
        """Before the stage abandons the samples that a backup is waiting for."""
        if self._committing:
            self._committing.cancel()

    def clear(self) -> None:
        """Free the memory."""
        self.abandon()
        self._keepers.stop()
        self.latest, self._copies, self._bytes, self._not_before = None, {}, {}, 0.0

    async def restore(self, backup: Backup) -> None:
        """Put the trainers where it has them. `Damaged` if it is gone."""
        self._copies = {}
        await together(map(self._read, backup.copies, backup.copies.values()))
        self._copies = {each: (each.updates_begun, own) for each, own in backup.copies.items()}

    async def _read(self, trainer: Trainer, own: _Copy) -> None:
        async def files() -> list[Path]:
            try:
                return await own.files(trainer.group.name)
            except WorkerLost:
                raise Damaged("the process that held it has died") from None

        await files()  # If a node is lost, this tells before its workers find a new one.
        await trainer.start()
        if _nodes(trainer.group.workers) != _nodes(own.keepers):
            raise Damaged(f"{trainer.group.name} has moved to other nodes")
        await trainer.restore_backup(await files())

    @property
    def _due(self) -> bool:
        return self._wanted != "never" and time.monotonic() >= self._not_before

    def _is_copied(self, trainer: Trainer) -> bool:
        begun, own = self._copies.get(trainer, (None, _Copy((), 0)))
        return begun == trainer.updates_begun and all(keeper.ready for keeper in own.keepers)

    async def _write(self, trainer: Trainer) -> None:
        """The caller holds the trainer's turn."""
        if not self._due or self._is_copied(trainer):
            return
        self.abandon()  # One that is still waiting has its files where this one is about to write.
        side = 1 - self.latest.copies[trainer].side if self.latest else 0
        try:
            trainer.group.require_whole()
            own = _Copy(await together(map(self._keepers.beside, trainer.group.workers)), side)
            if await self._fits(trainer, own):
                files, began = await own.files(trainer.group.name), time.monotonic()
                await trainer.back_up(files)
                self._seconds += time.monotonic() - began
                self._copies[trainer] = trainer.updates_begun, own
        except Rollback:
            raise
        except RunError as error:
            self._journal.warn("backup", f"a step has no in-memory checkpoint: {error}")

    async def _fits(self, trainer: Trainer, own: _Copy) -> bool:
        """If it does not, `auto` becomes `never`."""
        if self._wanted != "auto" or trainer in self._bytes:
            return True
        sizes, taken = await trainer.backup_sizes(), Counter[str]()
        for node, size in zip(_nodes(own.keepers), sizes, strict=True):
            taken[node] += 2 * size
        self._bytes[trainer] = taken
        for keeper in set(own.keepers):
            available = await keeper.call(lambda role: role.available)
            room = min(BACKUP_SHARE * keeper.process.memory, _OF_AVAILABLE * available)
            if (needed := sum(each[keeper.process.node] for each in self._bytes.values())) > room:
                self._wanted = "never"
                self._journal.note(
                    f"In-memory checkpoints are off: {keeper.process.host} can spare "
                    f"{room / 2**30:.1f} GiB, and they need at least {needed / 2**30:.1f}. "
                    "checkpoint.in_memory=always keeps them all the same."
                )
                return False
        return True


def _nodes(workers: Sequence[Worker[Any]]) -> list[str]:
    return [worker.process.node for worker in workers]
