"""Carries a stage from step to step, through failures, resizes, changes and requests to stop."""

import asyncio
import json
import time

from actors.errors import DataLost, InputError
from orchestrator.checkpoint import mirror
from orchestrator.checkpoint.best import Best
from orchestrator.checkpoint.export import describe_export
from orchestrator.checkpoint.store import Checkpoint
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.trainers import Rollback
from orchestrator.config.schema import JobConfig
from orchestrator.run import sizes
from orchestrator.run.changes import Changes
from orchestrator.run.recovery import Recovery
from orchestrator.run.remote import Remote
from orchestrator.run.resizing import resize
from orchestrator.run.settings import Settings
from orchestrator.run.signals import Signals
from orchestrator.stages.stage import Stage, StepResult
from orchestrator.telemetry.folder import EVAL_SAMPLES, EXPORTED
from orchestrator.telemetry.journal import Journal


class Runner:
    def __init__(
        self,
        settings: Settings,
        stage: Stage,
        fleet: Fleet,
        journal: Journal,
        recovery: Recovery,
        signals: Signals,
    ) -> None:
        self._settings = settings
        self._stage = stage
        self._fleet = fleet
        self._journal = journal
        self._recovery = recovery
        self._signals = signals
        self._remote = Remote(settings, fleet, journal)
        self._changes = Changes(settings, stage, fleet, journal)

    async def run(self, checkpoint: Checkpoint | None) -> None:
        began = time.monotonic()
        try:
            self._changes.listen()
            await self._remote.publish(checkpoint.step if checkpoint else 0)
            await self._fleet.start()
            await self._recovery.go_to(checkpoint)
            if checkpoint:
                step = self._journal.step  # An earlier one, if the ranks found damage.
                self._journal.event("resume", None, f"going on after step {step}", began)
            self._signals.patient = True
            while True:
                try:
                    await self._proceed()
                    break
                except DataLost as lost:
                    await self._recovery.resample(lost)
                except Rollback as rollback:
                    if self._stopping:  # There is no time to redo steps, so save what can be.
                        await self._recovery.rescue()
                    await self._recovery.recover(rollback.loss)
            self._stage.abandon()
            await self._fleet.close()
        except Exception:
            await self._recovery.rescue()
            await self._fleet.close()
            raise
        finally:
            self._stage.abandon()
            self._fleet.stop()
            self._journal.saved(self._recovery.saver.last_step)
            await self._changes.close()

    @property
    def _config(self) -> JobConfig:
        return self._settings.current

    @property
    def _is_finished(self) -> bool:
        return self._journal.step >= self._config.run.steps or bool(self._stage.done)

    @property
    def _stopping(self) -> bool:
        return bool(self._signals.received) or self._remote.stopping

    async def _proceed(self) -> None:
        journal = self._journal
        await self._catch_up_on_evaluation()
        while await self._goes_on():
            journal.saved(self._recovery.saver.last_step)
            await self._serve_requests()
            if self._stopping:
                await self._recovery.save_and_wait()
                journal.note(f"Stopped after step {journal.step}. The same command resumes it.")
                return await self._remote.close(journal.step, unfinished=True)
            if journal.step == 0 and self._stage.evaluates:
                await self._evaluate(0)
                journal.timeline.drain()
            await self._step(journal.step + 1)
        await self._changes.close()
        await self._finish()
        return await self._remote.close(journal.step)

    async def _goes_on(self) -> bool:
        """A change that is under way as the last step ends may yet extend the run."""
        await self._changes.apply(wait=lambda: self._is_finished and not self._stopping)
        return not self._is_finished

    async def _step(self, step: int) -> None:
        every, timeline = self._config.checkpoint.every, self._journal.timeline
        began = time.perf_counter()
        if (result := await self._unless_overdue(step)) is None:
            return
        self._recovery.finished(step)
        fragile = self._recovery.is_fragile(step)
        try:
            due = fragile or (every and step % every == 0)
            if self._evaluation_is_due(step):
                with timeline.phase("eval"):
                    due = await self._evaluate(step) or due
            await self._recovery.backups.take(step, self._recovery.best)
            if due:
                with timeline.phase("checkpoint"):
                    await self._recovery.save(step)
        finally:
            # A checkpoint cannot commit before the next await, so it never gets ahead of the logs.
            seconds = time.perf_counter() - began
            self._remote.metrics = {**result.metrics, **timeline.drain(), "time/step": seconds}
            self._journal.stepped(step, self._remote.metrics, result.samples, result.inspected)
        await self._recovery.saver.settle(wait=fragile)

    async def _unless_overdue(self, step: int) -> StepResult | None:
        """A step that holds up a stop is given up, as long as it has changed nothing."""

        def updates() -> int:
            return sum(trainer.updates_begun for trainer in self._stage.trainers)

        before, stepping = updates(), asyncio.create_task(self._stage.step(step))
        try:
            while not (await asyncio.wait([stepping], timeout=0.5))[0]:
                if self._signals.overdue and updates() == before:
                    self._stage.abandon()
                    return None
            return stepping.result()
        finally:
            stepping.cancel()

    def _evaluation_is_due(self, step: int) -> bool:
        last = step == self._config.run.steps or self._stage.done
        return self._stage.evaluates and bool(last or step % self._config.eval.every == 0)

    async def _evaluate(self, step: int) -> bool:
        """Whether this step is the best so far."""
        evaluation, recovery = await self._stage.evaluate(step), self._recovery
        self._journal.evaluated(step, evaluation.metrics, evaluation.samples)
        if recovery.best and not recovery.best.compares_with(evaluation):
            changed = "the held-out rows, or how they are sampled, played or scored, have changed"
            self._journal.warn(changed, f"{changed}, so the best step is chosen anew from here")
            recovery.best = Best(evaluation.basis, earlier=recovery.best.kept)
        recovery.best = recovery.best or Best(evaluation.basis)
        return recovery.best.offer(step, evaluation)

    async def _catch_up_on_evaluation(self) -> None:
        """A run that failed while it evaluated has saved that step without its evaluation."""
        journal, step = self._journal, self._journal.step
        evaluated = [record["step"] for record in journal.folder.records("evals.jsonl")]
        if step and evaluated and step not in evaluated and self._evaluation_is_due(step):
            journal.folder.rewind(step - 1, [EVAL_SAMPLES])
            await self._evaluate(step)
            self._recovery.amend_best()
            journal.timeline.drain()

    async def _finish(self) -> None:
        journal, best = self._journal, self._recovery.best
        if self._stage.done:
            journal.note(self._stage.done)
        if best and best.caveat:
            journal.show_warning(best.caveat)  # Not kept, since a longer run may disprove it.
        elif best and best.step not in (None, journal.step):
            journal.note(f"Step {best.step} evaluated best. `parley export --best` gives it.")
        await self._recovery.save_and_wait(in_turn=True)
        export = describe_export(await self._recovery.verified())
        await self._stage.trainers[0].export(export, journal.folder.store / export.role)
        folder = await asyncio.to_thread(mirror.download_model, journal.folder, export.role)
        journal.folder.write(EXPORTED, json.dumps(journal.step))
        journal.note(f"The trained model is in {folder}")

    async def _serve_requests(self) -> None:
        journal = self._journal
        while request := await self._remote.next_request(journal.step):
            try:
                async with self._changes.placing:
                    await resize(request["scale"], self._fleet, self._recovery, journal)
            except InputError as refusal:
                journal.warn(str(refusal), f"scaling was refused: {refusal}")
                await self._remote.answer(journal.step, error=str(refusal))
            else:
                sizes.remember(journal.folder, self._config, self._fleet.sizes)
                await self._remote.answer(journal.step)
