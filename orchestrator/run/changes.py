"""The run's side of `parley set`.

A change is checked, and its rewarders are started and tried, while the run goes on. So a refusal
costs the run nothing, and does not wait for a step to end. What passes takes over between two.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from actors.errors import InputError, ParleyError
from orchestrator.checkpoint.mirror import upload_records
from orchestrator.clients.rewarder import RewarderClient
from orchestrator.cluster import inbox
from orchestrator.cluster.fleet import Fleet
from orchestrator.config import bundles
from orchestrator.config.change import Change, rewarders_to_start
from orchestrator.config.differences import describe, differences
from orchestrator.config.schema import JobConfig, TrainConfig
from orchestrator.run import sizes
from orchestrator.run.settings import Settings
from orchestrator.stages.ppo import PPO
from orchestrator.stages.stage import Stage
from orchestrator.stages.trials import check_rewarders, tried_rewarder
from orchestrator.telemetry.journal import Journal

logger = logging.getLogger(__name__)


@dataclass
class _Prepared:
    config: JobConfig
    changed: list[str]
    rewarders: dict[str, RewarderClient] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Changes:
    """It takes one at a time, in the order that they came."""

    def __init__(self, settings: Settings, stage: Stage, fleet: Fleet, journal: Journal) -> None:
        self.placing = asyncio.Lock()
        """Held while workers are started, which a resize must not come between."""
        self._settings = settings
        self._stage = stage
        self._fleet = fleet
        self._journal = journal
        self._folder = journal.folder.path
        self._open: tuple[inbox.Letter, asyncio.Task[_Prepared | None]] | None = None
        self._listener: asyncio.Task[None] | None = None
        self._awaits_samples = False
        self._sent: set[Path] = set()
        """The bundles that came with the open change."""

    def listen(self) -> None:
        self._listener = asyncio.create_task(self._listen())

    async def close(self) -> None:
        """Refuse what is open, and take no more."""
        if tasks := [*filter(None, [self._listener, self._open and self._open[1]])]:
            for task in tasks:
                task.cancel()
            self._listener = self._open = None
            await asyncio.wait(tasks)

    async def _listen(self) -> None:
        with inbox.listening(self._folder):
            while True:
                self._look()
                await asyncio.sleep(inbox.POLL_SECONDS)

    async def apply(self, wait: Callable[[], bool]) -> None:
        """Between two steps: those that are ready, and the others for as long as it may `wait`."""
        while self._listener and self._look() and self._open:
            letter, preparing = self._open
            while wait() and not (preparing.done() or self._awaits_samples):
                await asyncio.wait([preparing], timeout=inbox.POLL_SECONDS)
            if not preparing.done():
                return
            if prepared := preparing.result():
                await self._take_over(letter, prepared)
                self._open = None

    def _look(self) -> bool:
        """Whether a change is open."""
        if self._open and self._open[1].done() and not self._open[1].result():
            self._open = None
        if not self._open and (letter := inbox.oldest_letter(self._folder)):
            self._open = letter, asyncio.create_task(self._prepare(letter))
        return bool(self._open)

    async def _prepare(self, letter: inbox.Letter) -> _Prepared | None:
        """None if it is answered already."""
        self._sent = set()
        try:
            if not letter.withdrawn and (prepared := await self._checked(letter)).changed:
                self._journal.say(f"After this step: {'; '.join(prepared.changed)}")
                return prepared
            letter.answer(step=self._journal.step, changed=[], warnings=[])
        except Exception as error:  # Whatever is wrong with a change, the run goes on.
            if not isinstance(error, ParleyError):
                logger.exception("a change failed")
            await self._refuse(
                letter, str(error) if isinstance(error, ParleyError) else repr(error)
            )
        return None

    async def _checked(self, letter: inbox.Letter) -> _Prepared:
        before, stage, folder = self._settings.current, self._stage, self._folder
        change = Change.decode(letter.path.read_bytes())
        self._sent = bundles.unpack(change.files, folder)
        config = await asyncio.to_thread(
            change.applied_to, before, folder, self._settings.count + 1
        )
        self._require_steps_left(config)
        found = differences(bundles.relative(before, folder), bundles.relative(config, folder))
        prepared = _Prepared(config, describe(found))
        if not (isinstance(stage, PPO) and isinstance(config, TrainConfig)):
            return prepared
        assert isinstance(before, TrainConfig)
        names = rewarders_to_start(before, config)
        await check_rewarders(config, names, stage)
        for name in names:
            self._awaits_samples = not stage.recent
            while not stage.recent:
                await asyncio.sleep(inbox.POLL_SECONDS)
            self._awaits_samples = False
            async with self.placing:
                sized = self._keeping_its_size(name, before, config)
                warn = prepared.warnings.append
                prepared.rewarders[name] = await tried_rewarder(
                    sized, name, self._fleet, stage.recent, warn
                )
        return prepared

    def _keeping_its_size(self, name: str, before: TrainConfig, config: TrainConfig) -> TrainConfig:
        """As `parley scale` has left it, unless the change says otherwise."""
        old, new = before.rewards.get(name), config.rewards[name]
        if old and old.workers == new.workers:
            new = replace(new, workers=self._fleet.sizes[f"rewards.{name}"])
        return replace(config, rewards={name: new})

    def _require_steps_left(self, config: JobConfig) -> None:
        step, steps = self._journal.step, config.run.steps
        if steps != self._settings.current.run.steps and steps <= step:
            raise InputError(f"run.steps: step {step} is done already. Give a later one than that")

    async def _take_over(self, letter: inbox.Letter, prepared: _Prepared) -> None:
        """A lost trainer can come in the way only before anything has changed. It stays open."""
        began, journal, config = time.monotonic(), self._journal, prepared.config
        try:
            self._require_steps_left(config)
            if letter.withdrawn:
                raise InputError("it was withdrawn")
        except InputError as error:
            return await self._refuse(letter, str(error))
        await self._stage.reconfigure(config, prepared.rewarders)
        self._settings.adopt(config, journal.folder)
        retired = self._fleet.promote(config.roles())
        sizes.remember(journal.folder, config, self._fleet.sizes)
        journal.reconfigure(config)
        journal.event("change", None, "; ".join(prepared.changed), began)
        try:
            await asyncio.to_thread(upload_records, journal.folder)
        except ParleyError as error:
            prepared.warnings.append(f"checkpoint.uri gets this with the next checkpoint: {error}")
        for warning in prepared.warnings:
            journal.show_warning(warning)
        letter.answer(step=journal.step, changed=prepared.changed, warnings=prepared.warnings)
        return await self._fleet.retire(retired)

    async def _refuse(self, letter: inbox.Letter, reason: str) -> None:
        """The reason may quote a secret that was pasted by mistake, so only its sender sees it."""
        self._journal.say("A change was refused, and nothing has changed.")
        for bundle in self._sent:
            shutil.rmtree(bundle, ignore_errors=True)
        letter.answer(error=reason)
        async with self.placing:
            await self._fleet.retire()
