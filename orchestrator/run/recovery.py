"""Keeping finished steps, and going back to the newest that is kept when a trainer is lost."""

import asyncio
import copy
import time
from collections.abc import Mapping
from typing import Any

from actors.errors import Damaged, DataLost, ParleyError, RunError
from orchestrator.checkpoint import in_flight
from orchestrator.checkpoint.best import Best
from orchestrator.checkpoint.cursor import state_with_cursor
from orchestrator.checkpoint.saver import Saver
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.tasks import together
from orchestrator.cluster.trainers import Rollback
from orchestrator.cluster.worker import WorkerLost
from orchestrator.config.schema import CheckpointConfig
from orchestrator.run.backups import Backup, Backups
from orchestrator.stages.stage import Stage
from orchestrator.telemetry.journal import Journal


class Recovery:
    def __init__(
        self,
        stage: Stage,
        fleet: Fleet,
        journal: Journal,
        provenance: Mapping[str, Any],
        config: CheckpointConfig,
    ) -> None:
        """`provenance` is the part of a manifest that says what was trained, and on what."""
        self._stage = stage
        self._fleet = fleet
        self._journal = journal
        self._provenance = provenance
        self._checkpoints = Checkpoints(journal.folder.store)
        self.saver = Saver(journal.folder, stage.trainers, config.keep)
        self.backups = Backups(config.in_memory, stage, fleet.keepers, journal)
        self.best: Best | None = None
        self._updates: list[int] | None = None
        """Each trainer's count of them after the last step. None while they are being restored."""
        self._last_begun = 0
        """The step of the newest checkpoint that was begun."""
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
        self._last_begun = step
        manifest = {"step": step, "best": self.best and self.best.to_json(), **self._provenance}
        state = await self._stage.state() | await self._stage.calibration()
        await self.saver.begin(manifest, state, in_turn)

    async def save_and_wait(self, in_turn: bool = False) -> None:
        """Returns once the last finished step, if there is one, has a whole checkpoint."""
        await self.saver.settle()
        if self._journal.step not in (0, self.saver.last_step):
            await self.save(self._journal.step, in_turn)
            await self.saver.settle()

    async def verified(self) -> Checkpoint:
        """What `save_and_wait` wrote. Whoever reads its tensors verifies them."""
        folder = self._checkpoints.folder(self._journal.step)
        return await asyncio.to_thread(Checkpoint.open, folder, blocks=False)

    def amend_best(self) -> None:
        """For a step that was evaluated after it was saved."""
        self._checkpoints.amend(self._journal.step, best=self.best and self.best.to_json())

    async def rescue(self) -> None:
        """Save the finished steps of a run that is failing, if anything still holds them."""
        self._abandon()
        await self._finish_saving()
        if self._journal.step in (0, self.saver.last_step):
            return
        try:
            await self._return_to_a_whole_step()
            await self._forget_unsaved_best()
            await self.save_and_wait()
        except (ParleyError, OSError) as error:
            saved = self.saver.last_step or 0
            self._journal.show_warning(f"the steps after {saved} could not be saved: {error}")
        else:
            step = self._journal.step
            self._journal.note(f"Step {step} is saved. The same command resumes the run.")

    async def go_to(self, checkpoint: Checkpoint | None) -> None:
        """Put the run where the checkpoint left it, or with None at its start."""
        try:
            await self._restore_checkpoint(checkpoint)
        except Rollback as rollback:
            await self.recover(rollback.loss)

    async def recover(self, loss: WorkerLost) -> None:
        journal = self._journal
        began, reached, first = time.monotonic(), journal.step, loss
        while True:
            self._abandon()
            await self._finish_saving()
            self._losses.append(loss)
            group = self._fleet.groups[loss.role]
            if len(self._losses) > self._fleet.max_retries:
                raise group.give_up(self._losses[0], len(self._losses))
            story = group.learn_from(loss)
            try:
                await self._restore_newest()
                break
            except Rollback as again:
                loss = again.loss
        lost = reached - journal.step
        story = f"{story}; back to step {journal.step}, with {lost} finished steps to redo"
        journal.event("recovery", first.role, story, began, lost)

    async def resample(self, lost: DataLost) -> None:
        """Unless the step had begun to change the weights, only its sampling is done again."""
        began, stage = time.monotonic(), self._stage
        loss = WorkerLost(stage.trainers[0].group.name, str(lost))
        self._abandon()
        try:
            await self._require_a_whole_step()
        except RunError:
            return await self.recover(loss)
        self._losses.append(loss)
        if len(self._losses) > self._fleet.max_retries:
            raise stage.trainers[0].group.give_up(self._losses[0], len(self._losses))
        stage.restore(self._journal.step, await stage.state() | {"in_flight": None})
        self._journal.rewind(self._journal.step or None)
        return self._journal.event("recovery", None, f"{lost}; sampling anew", began)

    def _abandon(self) -> None:
        self.backups.abandon()
        self._stage.abandon()

    @property
    def _backup(self) -> Backup | None:
        """Unless the last checkpoint is newer."""
        backup = self.backups.latest
        return backup if backup and backup.step >= (self.saver.last_step or 0) else None

    async def _require_a_whole_step(self) -> None:
        if self._updates is None:
            raise RunError("the trainers were going back to an earlier step")
        pairs = zip(self._stage.trainers, self._updates, strict=True)
        if not all([await trainer.stands_at(updates) for trainer, updates in pairs]):
            raise RunError(f"step {self._journal.step + 1} had begun to change the weights")

    async def _return_to_a_whole_step(self) -> None:
        try:
            await self._require_a_whole_step()
        except RunError:
            if not (backup := self._backup) or backup.step == self.saver.last_step:
                raise
            await self._restore_backup(backup)
            self._stage.abandon()

    async def _restore_newest(self) -> None:
        if backup := self._backup:
            try:
                await self._restore_backup(backup)
            except Damaged as damage:
                self._journal.show_warning(f"the in-memory checkpoint is lost: {damage}")
            else:
                await self._forget_unsaved_best()
                if min(self._last_begun, backup.step) > (self.saver.last_step or 0):
                    await self.save(backup.step)  # In place of the one that the failure cut short.
                return
        if (checkpoint := await self._latest()) is None:
            for trainer in self._fleet.trainers.values():
                trainer.kill_workers()  # Only loading the models anew leads back to the start.
        await self._restore_checkpoint(checkpoint)

    async def _restore_backup(self, backup: Backup) -> None:
        self._updates = None
        await self.backups.restore(backup)
        self._stage.restore(backup.step, backup.state)
        self._updates = [trainer.updates for trainer in self._stage.trainers]
        self.best = copy.deepcopy(backup.best)
        self._journal.rewind(backup.step)

    async def _restore_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        """Or the one before it, if the ranks find damage as they read."""
        damaged: dict[int, Damaged] = {}
        while True:
            try:
                return await self._restore(checkpoint)
            except Damaged as damage:
                assert checkpoint is not None
                damaged[checkpoint.step] = damage
                checkpoint = await self._latest(damaged)

    async def _forget_unsaved_best(self) -> None:
        """If the best step's checkpoint failed, the best before it must not give way."""
        if self.best and self.best.step not in (
            None,
            self._journal.step,
            *self._checkpoints.steps(),
        ):
            self.best = _best_of(await self._latest())

    async def _latest(self, damaged: Mapping[int, Damaged] = {}) -> Checkpoint | None:
        def warn(damage: Damaged) -> None:
            text = f"{damage}. Trying the checkpoint before it."
            self._journal.warn(text, text)

        return await asyncio.to_thread(self._checkpoints.latest, warn, damaged, blocks=False)

    async def _finish_saving(self) -> None:
        """After a failure: commit the last checkpoint, if all its writers lived to finish."""
        try:
            await self.saver.settle()
        except Rollback as rollback:
            self._journal.show_warning(f"the last checkpoint was not finished: {rollback}")
        except (ParleyError, OSError) as error:
            self._journal.warn(str(error), str(error))

    async def _restore(self, checkpoint: Checkpoint | None) -> None:
        self.backups.clear()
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
        self._stage.restore(step, await self._stage_state(checkpoint) if checkpoint else {})
        self._updates = [trainer.updates for trainer in self._stage.trainers]
        self.saver.last_step, self._last_begun = step or None, step
        self.best = _best_of(checkpoint)
        self._checkpoints.set_aside_after(step)
        self._journal.rewind(self.saver.last_step)

    async def _stage_state(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        state, ranks = state_with_cursor(checkpoint, self._journal.folder), self._stage.trainers[0]
        return await in_flight.load(state, checkpoint.path, checkpoint.step, ranks.group)


def _best_of(checkpoint: Checkpoint | None) -> Best | None:
    stored = checkpoint and checkpoint.manifest["best"]
    return Best.from_json(stored) if stored else None
