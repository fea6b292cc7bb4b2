"""Starting a new rewarder beside those of a running job, and trying it before it takes over."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from actors.errors import InputError
from actors.rewards import RewarderConfig, rewarder_class
from actors.rewards.endpoint import EndpointConfig
from actors.types.sample import Sample
from orchestrator.algorithm.rewards import RewardMix, matches
from orchestrator.clients.rewarder import RewarderClient
from orchestrator.cluster.fleet import Fleet
from orchestrator.config.schema import TrainConfig
from orchestrator.stages.ppo import PPO


async def check_rewarders(config: TrainConfig, names: Sequence[str], ppo: PPO) -> None:
    """As the preflight does, and so without weights, workers or network."""
    problems = []
    for name in names:
        rewarder = config.rewards[name]
        for rows in filter(None, (ppo.prompts, ppo.held_out)):
            check = rewarder_class(rewarder.kind).check
            problems += await asyncio.to_thread(check, name, rewarder, rows.columns)
    if problems:
        raise InputError.listing(list(dict.fromkeys(problems)))


async def tried_rewarder(
    config: TrainConfig,
    name: str,
    fleet: Fleet,
    recent: Sequence[Sample],
    warn: Callable[[str], None],
) -> RewarderClient:
    """Its workers are among the fleet's candidates, also when it fails."""
    role, rewarder = f"rewards.{name}", config.rewards[name]
    hurried = _hurried(rewarder)
    client = RewarderClient(fleet, name, hurried, config.run.in_process, warn, candidate=True)
    await fleet.reserve(fleet.sizes)
    await fleet.candidates[role].start()
    if samples := [each for each in recent if matches(rewarder.where, each.row)]:
        try:
            scores = await client.submit(samples)
        finally:
            client.clear()
        errors = [score.error for score in scores if score.error is not None]
        if len(errors) == len(scores):
            raise InputError(
                f"{role} could score none of {len(scores)} recent samples: {errors[0]}"
            )
        # This raises for any failure that would end the run.
        RewardMix({name: rewarder}).combine(samples, {name: scores})
    else:
        warn(f"{role} was not tried, since no recent sample passes its `where`")
    if hurried != rewarder:
        await fleet.candidates[role].reload(rewarder)
    return client


def _hurried(config: RewarderConfig) -> RewarderConfig:
    """A wrong address is to be refused in seconds, and not waited out like an outage."""
    if isinstance(config, EndpointConfig):
        return replace(config, wait_for_server=0.0, retries=min(config.retries, 3))
    return config
