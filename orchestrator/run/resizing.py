"""Changing the sizes of roles between two steps, or leaving them as they were."""

import time
from collections.abc import Mapping
from typing import Any

from actors.config import ModelConfig, RolloutConfig
from actors.errors import InputError, ParleyError
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.trainers import Rollback
from orchestrator.run.progress import Progress
from orchestrator.telemetry.journal import Journal


async def resize(
    wanted: Mapping[str, Any], fleet: Fleet, progress: Progress, journal: Journal
) -> None:
    """An InputError means that the run goes on at its old sizes."""

    async def apply(sizes: Mapping[str, int]) -> None:
        for name, frozen in fleet.frozen.items():
            if frozen.size != sizes[name]:
                await frozen.resize(sizes[name])
        for name, trainer in fleet.trainers.items():
            trainer.size = sizes[name]
        if not all(trainer.whole for trainer in fleet.trainers.values()):
            await progress.go_to(await progress.secured() if journal.step else None)

    began, before, after = time.monotonic(), fleet.sizes, fleet.sizes_with(wanted)
    changed = [name for name in after if after[name] != before[name]]
    budgets = [
        (group.config, group.config.micro_batch_tokens)
        for group in fleet.groups.values()
        if isinstance(group.config, ModelConfig | RolloutConfig)
    ]
    await fleet.placement.reserve(after)
    try:
        if journal.step and any(name in fleet.trainers for name in changed):
            await progress.secure()
        await apply(after)
    except Rollback:
        raise  # The request is still open, and is taken up again after the recovery.
    except ParleyError as failure:
        progress.forget_losses()
        for config, budget in budgets:
            config.micro_batch_tokens = budget  # Halving it did not help.
        await apply(before)
        raise InputError(f"the new workers did not start: {failure}") from None
    finally:
        fleet.placement.trim(fleet.sizes)
    for name in changed:
        story = f"{name} went from {before[name]} to {after[name]} workers"
        journal.event("resize", name, story, began)
