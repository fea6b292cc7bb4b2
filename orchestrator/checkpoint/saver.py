"""Taking a checkpoint without holding up the run."""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.errors import RunError
from orchestrator.checkpoint.store import Checkpoints
from orchestrator.cluster.trainers import Rollback, TrainerGroup


class Saver:
    def __init__(
        self, checkpoints: Checkpoints, trainers: Mapping[str, TrainerGroup], keep: int
    ) -> None:
        self._checkpoints = checkpoints
        self._trainers = trainers
        self._keep = keep
        self._committing: asyncio.Task[None] | None = None

    async def begin(self, manifest: dict[str, Any], state: Mapping[str, Any]) -> None:
        """Returns once the trainers hold copies. Writing and committing go on in the background."""
        await self.settle()
        partial = self._checkpoints.begin(manifest["step"])
        counters = {
            name: await group.save(partial / name) for name, group in self._trainers.items()
        }
        manifest = manifest | {"trainers": counters}
        self._committing = asyncio.create_task(self._commit(partial, manifest, state))

    async def settle(self, wait: bool = True) -> None:
        """Raise what the last checkpoint ran into, if anything."""
        if self._committing and (wait or self._committing.done()):
            committing, self._committing = self._committing, None
            await committing

    async def salvage(self) -> None:
        """After a failure: commit the last checkpoint if all its writers lived to finish."""
        with suppress(Rollback):
            await self.settle()

    async def _commit(
        self, partial: Path, manifest: dict[str, Any], state: Mapping[str, Any]
    ) -> None:
        try:
            files: dict[str, str] = {}
            for name, group in self._trainers.items():
                while (written := await group.saved()) is None:
                    await asyncio.sleep(0.1)
                files |= {f"{name}/{file}": checksum for file, checksum in written.items()}
            await asyncio.to_thread(self._finish, partial, manifest | {"files": files}, state)
        except Rollback:
            raise
        except (RunError, OSError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise RunError(
                f"the checkpoint of step {manifest['step']} was not saved: {error}. Earlier ones "
                "are intact. Make room, and run the same command again."
            ) from None

    def _finish(self, partial: Path, manifest: dict[str, Any], state: Mapping[str, Any]) -> None:
        self._checkpoints.commit(partial, manifest, state)
        self._checkpoints.prune(self._keep, manifest["best"] and manifest["best"]["step"])
