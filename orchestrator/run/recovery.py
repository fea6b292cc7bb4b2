"""Keeping finished steps in checkpoints, and going back to one when a trainer is lost."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from actors.errors import ParleyError
from orchestrator.checkpoint.best import Best
from orchestrator.checkpoint.cursor import state_with_cursor
from orchestrator.checkpoint.saver import Saver
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.tasks import together
from orchestrator.cluster.trainers import Rollback
from orchestrator.cluster.worker import WorkerLost
from orchestrator.stages.stage import Stage
from orchestrator.telemetry.journal import Journal


class Recovery:
    def __init__(
        self, stage: Stage, fleet: Fleet, journal: Journal, provenance: Mapping[str, Any], keep: int
    ) -> None:
        """`provenance` is the part of a manifest that says what was trained, and on what."""
        self._stage = stage
        self._fleet = fleet
        self._journal = journal
        self._provenance = provenance
        self._checkpoints = Checkpoints(journal.folder.store)
        self.saver = Saver(journal.folder, stage.trainers, keep)
        self.best: Best | None = None
        self._updates: list[int] | None = None
        """Each trainer's count of them after the last step. None until one follows a restore."""
        self._losses: list[WorkerLost] = []
        """Rollbacks since the run last got further than ever before."""
        self._furthest = 0

    def finished(self, step: int) -> None:
        self._updates = [trainer.updates for trainer in self._stage.trainers]
        if step > self._furthest:
            self._furthest = step
            self.forget_losses()

    def is_fragile(self, step: int) -> bool:
        """The next step ran out of memory before. If it does again, it should cost no others."""
        return step == self._furthest and any(loss.out_of_memory for loss in self._losses)

    def forget_losses(self) -> None:
        """The rollbacks so far no longer count towards `run.max_retries`."""
        self._losses = []

    async def save(self, step: int, in_turn: bool = False) -> None:
        """Begin a checkpoint, which is written in the background."""
        manifest = {"step": step, "best": self.best and self.best.to_json(), **self._provenance}
        await self.saver.begin(manifest, await self._stage.state(), in_turn)

    async def save_and_wait(self, in_turn: bool = False) -> None:
        """Returns once the last finished step, if there is one, has a whole checkpoint."""
        await self.saver.settle()
        if self._journal.step not in (0, self.saver.last_step):
            await self.save(self._journal.step, in_turn)
            await self.saver.settle()

    async def verified(self) -> Checkpoint:
        """What `save_and_wait` wrote, with its files verified."""
        folder = self._checkpoints.folder(self._journal.step)
        return await asyncio.to_thread(Checkpoint.open, folder)

    def amend_best(self) -> None:
        """For a step that was evaluated after it was saved."""
        self._checkpoints.amend(self._journal.step, best=self.best and self.best.to_json())

    async def rescue(self) -> None:
        """Save the finished steps of a run that is failing, if the trainers still hold them."""
        self._stage.abandon()
        await self._finish_saving()
        step, trainers = self._journal.step, self._stage.trainers
        if step in (0, self.saver.last_step) or self._updates is None:
            return None
        try:
            pairs = zip(trainers, self._updates, strict=True)
            if all([await trainer.stands_at(updates) for trainer, updates in pairs]):
                await self._forget_unsaved_best()
                await self.save_and_wait()
                return self._journal.note(
                    f"Step {step} is saved. The same command resumes the run."
                )
            reason = f"step {step + 1} had begun to change the weights"
        except (ParleyError, OSError) as error:
            reason = str(error)
        lost = f"the steps after {self.saver.last_step or 0} could not be saved: {reason}"
        return self._journal.show_warning(lost)

    async def go_to(self, checkpoint: Checkpoint | None) -> None:
        """Put the run where the checkpoint left it, or with None at its start."""
        try:
            await self._restore(checkpoint)
        except Rollback as rollback:
            await self.recover(rollback.loss)

    async def recover(self, loss: WorkerLost) -> None:
        journal = self._journal
        began, reached, first = time.monotonic(), journal.step, loss
        self._stage.abandon()
        await self._finish_saving()
        while True:
            self._losses.append(loss)
            group = self._fleet.groups[loss.role]
            if len(self._losses) > self._fleet.max_retries:
                raise group.give_up(self._losses[0], len(self._losses))
            story = group.learn_from(loss)
            checkpoint = await self._latest()
            if checkpoint is None:
                for trainer in self._fleet.trainers.values():
                    trainer.kill_workers()  # Only loading anew leads back to the start.
            try:
                await self._restore(checkpoint)
                break
            except Rollback as again:
                loss = again.loss
        lost = reached - journal.step
        story = f"{story}; back to step {journal.step}, with {lost} finished steps to redo"
        journal.event("recovery", first.role, story, began, lost)

    async def _forget_unsaved_best(self) -> None:
        """If the best step's checkpoint failed, the best before it must not give way."""
        if self.best and self.best.step not in (
            None,
            self._journal.step,
            *self._checkpoints.steps(),
        ):
            self.best = _best_of(await self._latest())

    async def _latest(self) -> Checkpoint | None:
        warn = self._journal.warn
        return await asyncio.to_thread(self._checkpoints.latest, lambda e: warn(str(e), str(e)))

    async def _finish_saving(self) -> None:
        """After a failure: commit the last checkpoint, if all its writers lived to finish."""
        try:
            await self.saver.settle()
        except Rollback as rollback:
            self._journal.show_warning(f"the last checkpoint was not finished: {rollback}")
        except (ParleyError, OSError) as error:
            self._journal.warn(str(error), str(error))

    async def _restore(self, checkpoint: Checkpoint | None) -> None:
        self._stage.abandon()
        self._updates = None
        await together(
            trainer.restore(
                checkpoint.path / trainer.group.name if checkpoint else None,
                checkpoint.manifest["trainers"][trainer.group.name] if checkpoint else {},
            )
            for trainer in self._stage.trainers
        )
        step = checkpoint.step if checkpoint else 0
        self._stage.restore(
            step, state_with_cursor(checkpoint, self._journal.folder) if checkpoint else {}
        )
        self.saver.last_step = step or None
        self.best = _best_of(checkpoint)
        self._checkpoints.set_aside_after(step)
        self._journal.rewind(self.saver.last_step)


def _best_of(checkpoint: Checkpoint | None) -> Best | None:
    stored = checkpoint and checkpoint.manifest["best"]
    return Best.from_json(stored) if stored else None
