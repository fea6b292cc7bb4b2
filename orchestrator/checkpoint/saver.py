"""Taking a checkpoint without holding up the run."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from actors.errors import RunError
from actors.storage import Location
from orchestrator.checkpoint import in_flight, mirror
from orchestrator.checkpoint.best import Best
from orchestrator.checkpoint.store import Checkpoints
from orchestrator.clients.trainer import TrainerClient
from orchestrator.cluster.trainers import Rollback
from orchestrator.telemetry.folder import RunFolder


class Saver:
    def __init__(
        self, folder: RunFolder, trainers: Sequence[TrainerClient[Any, Any]], keep: int
    ) -> None:
        self.last_step: int | None = None
        """The step of the newest checkpoint that is whole."""
        self._folder = folder
        self._checkpoints = Checkpoints(folder.store)
        self._trainers = {trainer.group.name: trainer for trainer in trainers}
        self._keep = keep
        self._committing: asyncio.Task[None] | None = None

    async def begin(
        self, manifest: dict[str, Any], state: Mapping[str, Any], in_turn: bool = False
    ) -> None:
        """Writing and committing go on in the background.

        `in_turn` takes longer, but a trainer that leaves its GPU then has nothing left to copy.
        """
        await self.settle()
        partial = self._checkpoints.begin(manifest["step"])
        counters = {}
        for name, trainer in self._trainers.items():
            counters[name] = await trainer.save(partial / name)
            if in_turn:
                await trainer.flush()
        manifest = manifest | {"trainers": counters}
        self._committing = asyncio.create_task(self._commit(partial, manifest, state))

    async def settle(self, wait: bool = True) -> None:
        """Raise what the last checkpoint ran into, if anything."""
        if self._committing and (wait or self._committing.done()):
            committing, self._committing = self._committing, None
            await committing

    async def _commit(
        self, partial: Location, manifest: dict[str, Any], state: Mapping[str, Any]
    ) -> None:
        step, best = (
            manifest["step"],
            Best.from_json(manifest["best"]).kept if manifest["best"] else [],
        )
        try:
            ranks = next(iter(self._trainers.values())).group
            state, files = await in_flight.save(state, partial, ranks)
            for name, trainer in self._trainers.items():
                while (written := await trainer.saved()) is None:
                    await asyncio.sleep(0.1)
                files |= {f"{name}/{file}": checksum for file, checksum in written.items()}
            # First, so that the history in the store is never behind a checkpoint.
            await asyncio.to_thread(mirror.upload_records, self._folder)
            await asyncio.to_thread(
                self._checkpoints.commit, partial, manifest | {"files": files}, state
            )
        except Rollback:
            raise
        except (RunError, OSError) as error:
            self._checkpoints.abandon(partial)
            raise RunError(
                f"the checkpoint of step {step} was not saved: {error}. Earlier ones "
                "are intact. Once that is mended, run the same command again."
            ) from None
        self.last_step = step
        await asyncio.to_thread(self._checkpoints.prune, self._keep, best)
