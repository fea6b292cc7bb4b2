"""The reference's client: of workers of its own, or of the policy's with the adapters off."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from actors.config import PolicyConfig, ReferenceConfig
from actors.rendezvous import World
from actors.teachers.config import ServedTeacherConfig, TeacherConfig
from actors.types.sample import Reading, Sample, readings, transcripts
from actors.types.trajectory import Dropped, Key, ReferenceLogprobs
from actors.types.transcript import Transcript
from orchestrator.clients.policy import PolicyClient
from orchestrator.clients.queue import RoleQueue, by_key
from orchestrator.clients.silence import Silence
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.worker import Worker, WorkerLost
from orchestrator.data.briefing import Briefing

if TYPE_CHECKING:
    from actors.roles.policy import Policy
    from actors.roles.reference import Reference
    from actors.roles.served_teacher import ServedTeacher

Found = Reading[ReferenceLogprobs] | Dropped


class ReferenceClient(RoleQueue["Reference | ServedTeacher", Sample, Found]):
    """A teacher's too."""

    def __init__(
        self,
        fleet: Fleet,
        role: str,
        config: ReferenceConfig | TeacherConfig,
        policy: PolicyConfig,
        policy_fingerprint: str,
        temperature: float,
        warn: Callable[[str], None],
    ) -> None:
        charged = policy if config.charge_odd_splits else None

        def build(config: Any, _: World) -> "Reference | ServedTeacher":
            from actors.bridge import ReferenceCodec
            from actors.roles.reference import Reference
            from actors.roles.served_teacher import ServedTeacher

            if isinstance(config, ServedTeacherConfig):
                codec = ReferenceCodec.load(role, config, policy_fingerprint, charged)
                return ServedTeacher(config, codec)
            return Reference(config, policy_fingerprint, temperature, role, charged)

        group = fleet.add_replicas(role, config, build, ["actors.roles.reference"])
        super().__init__(group, "reference_logprobs", group.repair)
        self._only_waits = isinstance(config, ServedTeacherConfig)
        self._silence = Silence(role, warn) if self._only_waits else None
        template = config.prompt_template if isinstance(config, TeacherConfig) else None
        self._briefing = Briefing(role, template) if template else None

    def reconfigure(self, temperature: float) -> None:
        self._group.adjust(lambda reference: reference.set_temperature(temperature))

    def clear(self) -> None:
        super().clear()
        if self._silence:
            self._silence.forget()

    async def _call(
        self, replica: Worker["Reference | ServedTeacher"], items: Sequence[Sample]
    ) -> dict[Key, Found]:
        held = transcripts(items)
        if self._briefing:
            held = held.then(_briefed, self._briefing)
        if self._silence:
            self._silence.sent(each.key for each in items)
        found = await replica.call(
            lambda reference: readings(reference.logprobs(held.get())),
            concurrent=self._only_waits,
        )
        if self._silence:
            self._silence.answered(each.key for each in items)
        return by_key(items, found)


def _briefed(batch: Sequence[Transcript], briefing: Briefing) -> list[Transcript]:
    return list(map(briefing.transcript, batch))


class SharedReferenceClient(RoleQueue["Policy", Sample, Found]):
    """The policy's ranks call together, so they are one replica."""

    def __init__(self, policy: PolicyClient) -> None:
        async def prepare(_: list[WorkerLost]) -> None:
            policy.group.require_whole()

        super().__init__(policy.group, "reference_logprobs", prepare)
        self._policy = policy

    def _replicas(self) -> list[Worker["Policy"]]:
        return self._group.workers[:1]

    async def _call(self, replica: Worker["Policy"], items: Sequence[Sample]) -> dict[Key, Found]:
        return by_key(items, await self._policy.reference_logprobs(items))
