"""The reference's client: of workers of its own, or of the policy's with the adapters off."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from actors.config import ReferenceConfig
from actors.rendezvous import World
from actors.types.trajectory import Dropped, Key, ReferenceLogprobs, Trajectory
from orchestrator.clients.policy import PolicyClient
from orchestrator.clients.queue import RoleQueue, by_key
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.worker import Worker, WorkerLost

if TYPE_CHECKING:
    from actors.roles.policy import Policy
    from actors.roles.reference import Reference

Found = ReferenceLogprobs | Dropped


class ReferenceClient(RoleQueue["Reference", Trajectory, Found]):
    def __init__(
        self, fleet: Fleet, config: ReferenceConfig, policy_fingerprint: str, temperature: float
    ) -> None:
        def build(config: ReferenceConfig, _: World) -> "Reference":
            from actors.roles.reference import Reference

            return Reference(config, policy_fingerprint, temperature)

        group = fleet.add_replicas("reference", config, build)
        super().__init__(group, "reference_logprobs", group.repair)

    async def _call(
        self, replica: Worker["Reference"], items: Sequence[Trajectory]
    ) -> dict[Key, Found]:
        transcripts = [each.transcript for each in items]
        return by_key(items, await replica.call(lambda reference: reference.logprobs(transcripts)))


class SharedReferenceClient(RoleQueue["Policy", Trajectory, Found]):
    """The policy's ranks call together, so they are one replica."""

    def __init__(self, policy: PolicyClient) -> None:
        async def prepare(_: list[WorkerLost]) -> None:
            policy.group.require_whole()

        super().__init__(policy.group, "reference_logprobs", prepare)
        self._policy = policy

    def _replicas(self) -> list[Worker["Policy"]]:
        return self._group.workers[:1]

    async def _call(
        self, replica: Worker["Policy"], items: Sequence[Trajectory]
    ) -> dict[Key, Found]:
        return by_key(items, await self._policy.reference_logprobs(items))
