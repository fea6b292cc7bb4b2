"""Changing the sizes of roles between two steps, or leaving them as they were."""

import time
from collections.abc import Mapping
from typing import Any

from actors.errors import InputError, ParleyError
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.trainers import Rollback
from orchestrator.run.recovery import Recovery
from orchestrator.telemetry.journal import Journal


async def resize(
    wanted: Mapping[str, Any], fleet: Fleet, recovery: Recovery, journal: Journal
) -> None:
    """An InputError means that the run goes on at its old sizes."""

    async def apply(sizes: Mapping[str, int]) -> None:
        for name, replicas in fleet.replicas.items():
            if replicas.size != sizes[name]:
                await replicas.resize(sizes[name])
        for name, trainer in fleet.trainers.items():
            trainer.size = sizes[name]
        if not all(trainer.whole for trainer in fleet.trainers.values()):
            await recovery.go_to(await recovery.verified() if journal.step else None)

    began, before, after = time.monotonic(), fleet.sizes, fleet.sizes_with(wanted)
    changed = [name for name in after if after[name] != before[name]]
    configs = {name: group.config for name, group in fleet.groups.items()}
    await fleet.reserve(after)
    try:
        if any(name in fleet.trainers for name in changed):
            await recovery.save_and_wait()
        await apply(after)
    except Rollback:
        raise  # The request is still open, and is taken up again after the recovery.
    except ParleyError as failure:
        recovery.forget_losses()
        for name, config in configs.items():
            fleet.groups[name].config = config  # Halving micro_batch_tokens did not help.
        await apply(before)
        raise InputError(f"the new workers did not start: {failure}") from None
    finally:
        fleet.trim()
    for name in changed:
        story = f"{name} went from {before[name]} to {after[name]} workers"
        journal.event("resize", name, story, began)
