"""Keeping a run's progress in checkpoints, and going back to one when a trainer is lost."""

import asyncio
import time
from dataclasses import asdict

from orchestrator.check.preflight import Preflight
from orchestrator.checkpoint.best import Best
from orchestrator.checkpoint.saver import Saver
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.tasks import together
from orchestrator.cluster.trainers import Rollback, TrainerGroup
from orchestrator.cluster.worker import WorkerLost
from orchestrator.stages.stage import Stage
from orchestrator.telemetry.journal import Journal


class Progress:
    def __init__(self, preflight: Preflight, stage: Stage, fleet: Fleet, journal: Journal) -> None:
        self._findings = preflight
        self._stage = stage
        self._fleet = fleet
        self._journal = journal
        self._checkpoints = Checkpoints(journal.folder.path)
        self.saver = Saver(self._checkpoints, fleet.trainers, preflight.config.checkpoint.keep)
        self.best: Best | None = None
        self._saved: int | None = None
        self._losses: list[WorkerLost] = []
        """Rollbacks since the run last got further than ever before."""
        self._furthest = 0

    def reached(self, step: int) -> None:
        if step > self._furthest:
            self._furthest = step
            self.forget_losses()

    def forget_losses(self) -> None:
        """The rollbacks so far no longer count towards `run.max_retries`."""
        self._losses = []

    async def save(self, step: int) -> None:
        """Begin a checkpoint, which is written in the background."""
        best = self.best and asdict(self.best)
        manifest = {"step": step, "best": best, **self._findings.provenance()}
        await self.saver.begin(manifest, await self._stage.state())
        self._saved = step

    async def secure(self) -> None:
        """Returns once the last finished step has a whole checkpoint."""
        if self._saved != self._journal.step:
            await self.save(self._journal.step)
        await self.saver.settle()

    async def secured(self) -> Checkpoint:
        """What `secure` wrote, with its files verified."""
        folder = self._checkpoints.folder(self._journal.step)
        return await asyncio.to_thread(Checkpoint.open, folder)

    async def go_to(self, checkpoint: Checkpoint | None) -> None:
        """Put the run where the checkpoint left it, or with None at its start."""
        try:
            await self._restore(checkpoint)
        except Rollback as rollback:
            await self.recover(rollback.loss)

    async def recover(self, loss: WorkerLost) -> None:
        journal = self._journal
        began, reached, first = time.monotonic(), journal.step, loss
        self._stage.restore({})
        await self.saver.salvage()
        while True:
            self._losses.append(loss)
            group = self._fleet.groups[loss.role]
            if len(self._losses) > self._findings.config.run.max_retries:
                raise group.give_up(self._losses[0], len(self._losses))
            story = group.learn_from(loss)
            checkpoint = await asyncio.to_thread(
                self._checkpoints.latest, lambda damage: journal.warn(str(damage), str(damage))
            )
            if checkpoint is None:
                for trainer in self._fleet.trainers.values():
                    trainer.stop()  # Loading the models anew is the only way back to the start.
            try:
                await self._restore(checkpoint)
                break
            except Rollback as again:
                loss = again.loss
        lost = reached - journal.step
        story = f"{story}; back to step {journal.step}, with {lost} finished steps to redo"
        journal.event("recovery", first.role, story, began, lost)

    async def _restore(self, checkpoint: Checkpoint | None) -> None:
        async def revive(group: TrainerGroup) -> None:
            try:
                await group.start()
            except WorkerLost as loss:
                raise Rollback(loss) from None
            if checkpoint:
                counters = checkpoint.manifest["trainers"][group.name]
                await group.each("load", checkpoint.path / group.name, counters)

        self._stage.restore({})
        await together(map(revive, self._fleet.trainers.values()))
        self._stage.restore(checkpoint.state if checkpoint else {})
        self._saved = checkpoint.step if checkpoint else None
        best = checkpoint.manifest["best"] if checkpoint else None
        self.best = best and Best(**best)
        self._checkpoints.set_aside_after(self._saved or 0)
        self._journal.rewind(self._saved)
