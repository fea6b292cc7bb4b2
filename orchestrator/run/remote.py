"""The driver's side of `parley status`, `scale` and `stop`."""

import asyncio
from collections.abc import Mapping
from typing import Any

from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.mailbox import end_as_stopped, open_mailbox
from orchestrator.config.job import job_id
from orchestrator.run.settings import Settings
from orchestrator.telemetry.journal import Journal


class Remote:
    """Does nothing in a run that is not a submitted job."""

    def __init__(self, settings: Settings, fleet: Fleet, journal: Journal) -> None:
        self.metrics: Mapping[str, float] = {}
        """Of the last step."""
        self._settings = settings
        self._journal = journal
        self._job = job_id()
        self._fleet = fleet
        self._mailbox = open_mailbox(self._job, journal.folder.path) if self._job else None
        self._requests: list[dict[str, Any]] = []

    @property
    def stopping(self) -> bool:
        return any("stop" in request for request in self._requests)

    async def publish(self, step: int) -> None:
        if self._mailbox:
            self._requests += await self._mailbox.exchange.remote(self._status(step))

    async def next_request(self, step: int) -> dict[str, Any] | None:
        """The oldest request to scale that has no answer yet."""
        await self.publish(step)
        return self._requests[0] if self._requests and not self.stopping else None

    async def answer(self, step: int, error: str | None = None) -> None:
        assert self._mailbox is not None
        await self._mailbox.answer.remote(self._status(step) | {"error": error})
        self._requests.pop(0)

    async def close(self, step: int, unfinished: bool = False) -> None:
        """The checkpoint is whole, which is what a request to stop waits for."""
        await self.publish(step)
        if self._job and unfinished and self.stopping:
            end_as_stopped(self._job)
        if self._requests:
            while self._requests:
                await self.answer(
                    step, None if "stop" in self._requests[0] else "the run has ended"
                )
            await asyncio.sleep(1)  # The mailbox goes with this process.

    def _status(self, step: int) -> dict[str, Any]:
        metrics = self.metrics
        roles = {
            name: {
                "workers": size,
                "time_share": metrics.get(f"time/role/{name}", 0) / metrics.get("time/step", 1),
            }
            for name, size in self._fleet.sizes.items()
        }
        reward = metrics.get("reward/mean")
        steps = self._settings.current.run.steps
        left = self._journal.pace.seconds_for(steps - step)
        return {"step": step, "steps": steps, "reward": reward, "roles": roles, "left": left}
