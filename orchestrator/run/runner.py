"""Carries a stage from step to step, through failures, resizes and requests to stop."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from actors.config import ModelConfig, RolloutConfig
from actors.errors import InputError, ParleyError
from orchestrator.check.findings import Findings
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.tasks import together
from orchestrator.cluster.trainers import Rollback, TrainerGroup
from orchestrator.cluster.worker import WorkerLost
from orchestrator.run import sizes
from orchestrator.run.best import Best
from orchestrator.run.checkpoints import Checkpoint, Checkpoints
from orchestrator.run.export import describe_export
from orchestrator.run.folder import EXPORTED
from orchestrator.run.journal import Journal
from orchestrator.run.remote import Remote
from orchestrator.run.saver import Saver
from orchestrator.run.signals import Signals
from orchestrator.run.stage import Stage


class Runner:
    def __init__(
        self, findings: Findings, stage: Stage, fleet: Fleet, journal: Journal, signals: Signals
    ) -> None:
        self._findings = findings
        self._config = findings.config
        self._stage = stage
        self._fleet = fleet
        self._journal = journal
        self._signals = signals
        self._checkpoints = Checkpoints(journal.folder.path)
        self._saver = Saver(self._checkpoints, fleet.trainers, self._config.checkpoint.keep)
        self._remote = Remote(self._config.run.steps, fleet)
        self._saved: int | None = None
        self._best: Best | None = None
        self._losses: list[WorkerLost] = []
        """Rollbacks since the run last got further than ever before."""
        self._furthest = 0

    async def run(self, checkpoint: Checkpoint | None) -> None:
        began = time.monotonic()
        await self._remote.publish(checkpoint.step if checkpoint else 0)
        await self._fleet.start()
        try:
            await self._restore(checkpoint)
        except Rollback as rollback:
            await self._recover(rollback.loss)
        if checkpoint:
            self._journal.event("resume", None, f"going on after step {checkpoint.step}", began)
        self._signals.patient = True
        try:
            while True:
                try:
                    return await self._proceed()
                except Rollback as rollback:
                    await self._recover(rollback.loss)
        except ParleyError:
            with suppress(ParleyError):
                await self._saver.settle()
            raise
        finally:
            self._stage.restore({})

    async def _proceed(self) -> None:
        journal = self._journal
        while journal.step < self._config.run.steps and not self._stage.done:
            await self._serve_requests()
            if self._signals.received or self._remote.stopping:
                if journal.step:
                    await self._save_now()
                journal.note(f"Stopped after step {journal.step}. The same command resumes it.")
                return await self._remote.close(journal.step)
            if journal.step == 0 and self._findings.held_out:
                await self._evaluate(0)
                journal.timeline.drain()
            await self._step(journal.step + 1)
        if self._stage.done:
            journal.note(self._stage.done)
        if self._best and self._best.caveat:
            journal.warn("no better", self._best.caveat)
        elif self._best and self._best.step not in (None, journal.step):
            journal.note(f"Step {self._best.step} evaluated best. `parley export --best` gives it.")
        await self._save_now()
        await self._export()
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
                await self._save(step)
        # The checkpoint cannot commit before the next await, so it never gets ahead of the logs.
        metrics = {**outcome.metrics, **timeline.drain(), "time/step": time.perf_counter() - began}
        self._journal.stepped(step, metrics, outcome.samples)
        self._remote.metrics = metrics
        if step > self._furthest:
            self._furthest, self._losses = step, []
        await self._saver.settle(wait=False)

    async def _evaluate(self, step: int) -> bool:
        """Whether this step is the best so far."""
        merit, metrics = await self._stage.evaluate(step)
        self._journal.evaluated(step, metrics)
        basis = self._findings.evaluation_basis()
        if self._best and self._best.basis != basis:
            changed = "the held-out rows or the rewarders have changed"
            self._journal.warn(changed, f"{changed}, so the best step is chosen anew from here")
            self._best = None
        self._best = self._best or Best(basis)
        return self._best.offer(step, merit)

    async def _save(self, step: int) -> None:
        manifest = {
            "step": step,
            "best": self._best and asdict(self._best),
            **self._findings.provenance(),
        }
        await self._saver.begin(manifest, await self._stage.state())
        self._saved = step

    async def _save_now(self) -> None:
        if self._saved != self._journal.step:
            await self._save(self._journal.step)
        await self._saver.settle()

    async def _export(self) -> None:
        """On a worker, since the driver holds no weights."""
        checkpoint = await asyncio.to_thread(
            Checkpoint.open, self._checkpoints.folder(self._journal.step)
        )
        export = describe_export(checkpoint)
        folder = self._journal.folder.path / export.role
        group = self._fleet.trainers[export.role]
        await group.ranks("actors.export:export_checkpoint", [(export, folder)], timeout=3600)
        self._journal.folder.write(EXPORTED, json.dumps(checkpoint.step))
        self._journal.note(f"The trained model is in {folder}")

    async def _restore(self, checkpoint: Checkpoint | None) -> None:
        """Put the trainers, the stage and the logs where the checkpoint left them."""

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
        self._best = best and Best(**best)
        self._checkpoints.set_aside_after(self._saved or 0)
        self._journal.rewind(self._saved)

    async def _recover(self, loss: WorkerLost) -> None:
        began, reached, first = time.monotonic(), self._journal.step, loss
        self._stage.restore({})
        await self._saver.salvage()
        while True:
            self._losses.append(loss)
            group = self._fleet.groups[loss.role]
            if len(self._losses) > self._config.run.max_retries:
                raise group.give_up(self._losses[0], len(self._losses))
            story = group.learn_from(loss)
            checkpoint = await asyncio.to_thread(
                self._checkpoints.latest,
                lambda damage: self._journal.warn(str(damage), str(damage)),
            )
            if checkpoint is None:
                for trainer in self._fleet.trainers.values():
                    trainer.stop()  # Loading the models anew is the only way back to the start.
            try:
                await self._restore(checkpoint)
                break
            except Rollback as again:
                loss = again.loss
        step = self._journal.step
        story = f"{story}; back to step {step}, with {reached - step} finished steps to redo"
        self._journal.event("recovery", first.role, story, began, reached - step)

    async def _serve_requests(self) -> None:
        while request := await self._remote.next_request(self._journal.step):
            try:
                await self._resize(request["scale"])
            except InputError as refusal:
                self._journal.warn(str(refusal), f"scaling was refused: {refusal}")
                await self._remote.answer(self._journal.step, error=str(refusal))
            else:
                await self._remote.answer(self._journal.step)

    async def _resize(self, wanted: Mapping[str, Any]) -> None:
        fleet, began, before = self._fleet, time.monotonic(), self._fleet.sizes
        after = fleet.sizes_with(wanted)
        budgets = [
            (config, config.micro_batch_tokens)
            for config in self._config.roles().values()
            if isinstance(config, ModelConfig | RolloutConfig)
        ]
        await fleet.placement.reserve(after)
        try:
            if self._journal.step and any(after[name] != before[name] for name in fleet.trainers):
                await self._save_now()
            await self._apply(after)
        except Rollback:
            raise  # The request is still open, and is taken up again after the recovery.
        except ParleyError as failure:
            self._losses = []
            for config, budget in budgets:
                config.micro_batch_tokens = budget  # Halving it did not help.
            await self._apply(before)
            raise InputError(f"the new workers did not start: {failure}") from None
        finally:
            fleet.placement.trim(fleet.sizes)
        sizes.remember(self._journal.folder, self._config, after)
        for name in (name for name in after if after[name] != before[name]):
            story = f"{name} went from {before[name]} to {after[name]} workers"
            self._journal.event("resize", name, story, began)

    async def _apply(self, wanted: Mapping[str, int]) -> None:
        for name, frozen in self._fleet.frozen.items():
            if frozen.size != wanted[name]:
                await frozen.resize(wanted[name])
        for name, trainer in self._fleet.trainers.items():
            trainer.size = wanted[name]
        if not all(trainer.whole for trainer in self._fleet.trainers.values()):
            step = self._journal.step
            try:
                await self._restore(
                    Checkpoint.open(self._checkpoints.folder(step)) if step else None
                )
            except Rollback as rollback:
                await self._recover(rollback.loss)
