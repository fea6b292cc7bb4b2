"""All the groups of a run."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from actors.config import TrainerConfig
from actors.errors import InputError, RunError
from orchestrator.cluster.device_lock import Turn
from orchestrator.cluster.group import Group, Role, Site
from orchestrator.cluster.placement import Placement
from orchestrator.cluster.replicas import FrozenGroup
from orchestrator.cluster.tasks import together
from orchestrator.cluster.trainers import TrainerGroup
from orchestrator.cluster.worker import WorkerLost
from orchestrator.config.schema import RunConfig
from orchestrator.telemetry.journal import Journal

_MOST_WORKERS = 1024
_CLOSING = 10.0  # Seconds


class Fleet:
    def __init__(
        self, roles: Sequence[Role], sizes: Mapping[str, int], run: RunConfig, journal: Journal
    ) -> None:
        self.placement = Placement({role.name: role.config for role in roles}, run.wait_for_nodes)
        self.trainers: dict[str, TrainerGroup] = {}
        self.frozen: dict[str, FrozenGroup] = {}
        site = Site(self.placement, journal, run.max_retries)
        turns: dict[str, Turn] = {}
        for role in roles:
            pool = self.placement.pool(role.name)
            need = pool.needs[role.name]
            if not need.computes:
                turn = Turn()
            elif need.gpus or need.cpus:
                turn = turns.setdefault(pool.name, Turn(evicts=pool.shares_gpus))
            else:
                turn = turns.setdefault("unreserved cores", Turn())
            if isinstance(role.config, TrainerConfig):
                self.trainers[role.name] = TrainerGroup(role, sizes[role.name], site, turn)
            else:
                self.frozen[role.name] = FrozenGroup(role, sizes[role.name], site, turn)

    @property
    def groups(self) -> Mapping[str, Group]:
        return {**self.frozen, **self.trainers}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: group.size for name, group in self.groups.items()}

    def sizes_with(self, wanted: Mapping[str, Any]) -> dict[str, int]:
        for name, size in wanted.items():
            if name not in self.groups:
                raise InputError(f"this run has no role {name!r}. It has {', '.join(self.groups)}")
            if type(size) is not int or not 1 <= size <= _MOST_WORKERS:
                raise InputError(f"{name}: needs from 1 to {_MOST_WORKERS} workers, not {size!r}")
            for problem in replace(self.groups[name].config, workers=size).problems():
                raise InputError(f"{name}.{problem}")
        return self.sizes | dict(wanted)

    async def start(self) -> None:
        await self.placement.reserve(self.sizes)
        try:
            await together(group.start() for group in self.groups.values())
        except WorkerLost as loss:
            raise RunError(f"while loading, {self.groups[loss.role].give_up(loss, 1)}") from None

    async def close(self) -> None:
        """Let roles release what they hold. The run is saved, so a failure costs nothing."""
        workers = (worker for group in self.frozen.values() for worker in group.workers)
        closing = (worker.ask("close", timeout=_CLOSING) for worker in workers)
        await asyncio.gather(*closing, return_exceptions=True)

    def stop(self) -> None:
        for group in self.groups.values():
            group.stop()
        self.placement.trim(dict.fromkeys(self.groups, 0))
