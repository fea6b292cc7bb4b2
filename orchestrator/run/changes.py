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
from orchestrator.cluster.tasks import unattended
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
    letter: inbox.Letter
    config: JobConfig
    changed: list[str]
    rewarders: dict[str, RewarderClient] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Changes:
    """It takes one at a time, in the order that they came."""

    def __init__(self, settings: Settings, stage: Stage, fleet: Fleet, journal: Journal) -> None:
        self.placing = asyncio.Lock()
        """Held while the fleet's groups change, which a resize must not come between."""
        self._settings = settings
        self._stage = stage
        self._fleet = fleet
        self._journal = journal
        self._folder = journal.folder.path
        self._listener: asyncio.Task[None] | None = None
        self._ready: _Prepared | None = None
        self._sent: set[Path] = set()
        """The bundles that came with the open change."""

    def listen(self) -> None:
        self._listener = asyncio.create_task(self._listen())

    async def close(self) -> None:
        """Refuse what is open, and take no more."""
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        self._listener = self._ready = None

    async def apply(self, wait: Callable[[], bool]) -> None:
        """Between two steps: one that is ready, and any others for as long as it may `wait`."""
        while self._listener and not self._listener.done():
            if self._ready:
                async with self.placing:
                    if self._ready and not self._obstacle(self._ready):
                        await self._take_over(self._ready)
            can_try = not isinstance(self._stage, PPO) or self._stage.recent
            if not (wait() and can_try and inbox.oldest_letter(self._folder)):
                return
            await asyncio.sleep(inbox.POLL_SECONDS)

    async def _listen(self) -> None:
        with inbox.listening(self._folder):
            while True:
                while letter := inbox.oldest_letter(self._folder):
                    try:
                        await self._serve(letter)
                    except Exception as error:  # Whatever is wrong with a change, the run goes on.
                        await self._refuse(letter, error)
                await asyncio.sleep(inbox.POLL_SECONDS)

    async def _serve(self, letter: inbox.Letter) -> None:
        """Until it is answered. Raises if it is to be refused."""
        self._sent, preparing = set(), unattended(asyncio.create_task(self._prepare(letter)))
        try:
            while not (await asyncio.wait([preparing], timeout=inbox.POLL_SECONDS))[0]:
                if letter.withdrawn:
                    raise InputError("it was withdrawn")
        finally:
            preparing.cancel()
            await asyncio.wait([preparing])
        if not (prepared := preparing.result()).changed:
            return letter.answer(step=self._journal.step, changed=[], warnings=[])
        if obstacle := self._obstacle(prepared):
            raise InputError(obstacle)
        self._journal.say(f"After this step: {'; '.join(prepared.changed)}")
        self._ready = prepared
        while True:
            await asyncio.sleep(inbox.POLL_SECONDS)
            async with self.placing:
                if self._ready is not prepared:
                    return None
                if obstacle := self._obstacle(prepared):
                    self._ready = None
                    raise InputError(obstacle)

    async def _prepare(self, letter: inbox.Letter) -> _Prepared:
        before, stage, folder = self._settings.current, self._stage, self._folder
        change, number = Change.decode(letter.path.read_bytes()), self._settings.count + 1
        self._sent = bundles.unpack(change.files, folder)
        config = await asyncio.to_thread(change.applied_to, before, folder, number)
        found = differences(bundles.relative(before, folder), bundles.relative(config, folder))
        prepared = _Prepared(letter, config, describe(found))
        if not (isinstance(stage, PPO) and isinstance(config, TrainConfig)):
            return prepared
        assert isinstance(before, TrainConfig)
        names = rewarders_to_start(before, config)
        await check_rewarders(config, names, stage)
        for name in names:
            while not stage.recent:
                await asyncio.sleep(inbox.POLL_SECONDS)
            async with self.placing:
                sized = self._keeping_its_size(name, before, config)
                prepared.rewarders[name] = await tried_rewarder(
                    sized, name, self._fleet, stage.recent, prepared.warnings.append
                )
        return prepared

    def _keeping_its_size(self, name: str, before: TrainConfig, config: TrainConfig) -> TrainConfig:
        """As `parley scale` has left it, unless the change says otherwise."""
        old, new = before.rewards.get(name), config.rewards[name]
        if old and old.workers == new.workers:
            new = replace(new, workers=self._fleet.sizes[f"rewards.{name}"])
        return replace(config, rewards={name: new})

    def _obstacle(self, prepared: _Prepared) -> str | None:
        """One that can come up while it waits."""
        step, steps = self._journal.step, prepared.config.run.steps
        if steps != self._settings.current.run.steps and steps <= step:
            return f"run.steps: step {step} is done already. Give a later one than that"
        return "it was withdrawn" if prepared.letter.withdrawn else None

    async def _take_over(self, prepared: _Prepared) -> None:
        """A lost trainer can come in the way only before anything has changed. It stays ready."""
        began, journal, config = time.monotonic(), self._journal, prepared.config
        await self._stage.reconfigure(config, prepared.rewarders)
        self._ready = None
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
        answer = prepared.letter.answer
        answer(step=journal.step, changed=prepared.changed, warnings=prepared.warnings)
        await self._fleet.retire(retired)

    async def _refuse(self, letter: inbox.Letter, error: Exception) -> None:
        """The reason may quote a secret that was pasted by mistake, so only its sender sees it."""
        if not isinstance(error, ParleyError):
            logger.error("a change failed", exc_info=error)
        what = "withdrawn" if letter.withdrawn else "refused"
        self._journal.say(f"A change was {what}, and nothing has changed.")
        for bundle in self._sent:
            shutil.rmtree(bundle, ignore_errors=True)
        letter.answer(error=str(error) if isinstance(error, ParleyError) else repr(error))
        async with self.placing:
            await self._fleet.retire()
