"""Carries a stage from step to step, through failures, resizes and requests to stop."""

import json
import time
from contextlib import suppress

from actors.errors import InputError, ParleyError
from orchestrator.check.preflight import Preflight
from orchestrator.checkpoint.best import Best
from orchestrator.checkpoint.export import describe_export
from orchestrator.checkpoint.store import Checkpoint
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.trainers import Rollback
from orchestrator.run import sizes
from orchestrator.run.progress import Progress
from orchestrator.run.remote import Remote
from orchestrator.run.resizing import resize
from orchestrator.run.signals import Signals
from orchestrator.stages.stage import Stage
from orchestrator.telemetry.folder import EXPORTED
from orchestrator.telemetry.journal import Journal


class Runner:
    def __init__(
        self, preflight: Preflight, stage: Stage, fleet: Fleet, journal: Journal, signals: Signals
    ) -> None:
        self._findings = preflight
        self._config = preflight.config
        self._stage = stage
        self._fleet = fleet
        self._journal = journal
        self._signals = signals
        self._progress = Progress(preflight, stage, fleet, journal)
        self._remote = Remote(self._config.run.steps, fleet)

    async def run(self, checkpoint: Checkpoint | None) -> None:
        began = time.monotonic()
        await self._remote.publish(checkpoint.step if checkpoint else 0)
        await self._fleet.start()
        await self._progress.go_to(checkpoint)
        if checkpoint:
            self._journal.event("resume", None, f"going on after step {checkpoint.step}", began)
        self._signals.patient = True
        try:
            while True:
                try:
                    return await self._proceed()
                except Rollback as rollback:
                    await self._progress.recover(rollback.loss)
        except ParleyError:
            with suppress(ParleyError):
                await self._progress.saver.settle()
            raise
        finally:
            self._stage.restore({})

    async def _proceed(self) -> None:
        journal = self._journal
        while journal.step < self._config.run.steps and not self._stage.done:
            await self._serve_requests()
            if self._signals.received or self._remote.stopping:
                if journal.step:
                    await self._progress.secure()
                journal.note(f"Stopped after step {journal.step}. The same command resumes it.")
                return await self._remote.close(journal.step)
            if journal.step == 0 and self._findings.held_out:
                await self._evaluate(0)
                journal.timeline.drain()
            await self._step(journal.step + 1)
        await self._finish()
        return await self._remote.close(journal.step)

    async def _step(self, step: int) -> None:
        config, timeline = self._config, self._journal.timeline
        began = time.perf_counter()
        outcome = await self._stage.step(step)
        last = step == config.run.steps or self._stage.done
        due = config.checkpoint.every and step % config.checkpoint.every == 0
        if self._findings.held_out and (last or step % config.eval.every == 0):
            with timeline.phase("eval"):
                due = await self._evaluate(step) or due
        if due:
            with timeline.phase("checkpoint"):
                await self._progress.save(step)
        # The checkpoint cannot commit before the next await, so it never gets ahead of the logs.
        metrics = {**outcome.metrics, **timeline.drain(), "time/step": time.perf_counter() - began}
        self._journal.stepped(step, metrics, outcome.samples)
        self._remote.metrics = metrics
        self._progress.reached(step)
        await self._progress.saver.settle(wait=False)

    async def _evaluate(self, step: int) -> bool:
        """Whether this step is the best so far."""
        merit, metrics = await self._stage.evaluate(step)
        self._journal.evaluated(step, metrics)
        progress, basis = self._progress, self._findings.evaluation_basis()
        if progress.best and progress.best.basis != basis:
            changed = "the held-out rows or the rewarders have changed"
            self._journal.warn(changed, f"{changed}, so the best step is chosen anew from here")
            progress.best = None
        progress.best = progress.best or Best(basis)
        return progress.best.offer(step, merit)

    async def _finish(self) -> None:
        journal, best = self._journal, self._progress.best
        if self._stage.done:
            journal.note(self._stage.done)
        if best and best.caveat:
            journal.show_warning(best.caveat)  # Not kept, since a longer run may disprove it.
        elif best and best.step not in (None, journal.step):
            journal.note(f"Step {best.step} evaluated best. `parley export --best` gives it.")
        await self._progress.secure()
        export = describe_export(await self._progress.secured())
        folder = journal.folder.path / export.role
        # On a worker, since the driver holds no weights.
        group = self._fleet.trainers[export.role]
        await group.ranks(
            "actors.training.export:export_checkpoint", [(export, folder)], timeout=3600
        )
        journal.folder.write(EXPORTED, json.dumps(journal.step))
        journal.note(f"The trained model is in {folder}")

    async def _serve_requests(self) -> None:
        journal = self._journal
        while request := await self._remote.next_request(journal.step):
            try:
                await resize(request["scale"], self._fleet, self._progress, journal)
            except InputError as refusal:
                journal.warn(str(refusal), f"scaling was refused: {refusal}")
                await self._remote.answer(journal.step, error=str(refusal))
            else:
                sizes.remember(journal.folder, self._config, self._fleet.sizes)
                await self._remote.answer(journal.step)
