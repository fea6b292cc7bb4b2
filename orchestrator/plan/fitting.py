"""The memory plan: sizes that fit the hardware, and each GPU's and host's peak with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from actors.config import RolloutConfig, WorkersConfig
from orchestrator.plan import sizing
from orchestrator.plan.host import HostUse
from orchestrator.plan.layout import Device, lay_out
from orchestrator.plan.memory import GIB, PHASES, Footprint, Parts, Phase, Workload, footprint
from orchestrator.plan.placement import Node

PROCESS = 0.75 * GIB
"""Of a GPU, for each process on it: CUDA's context and NCCL's buffers. Sleep does not free it."""


@dataclass(frozen=True)
class Overflow:
    roles: tuple[str, ...]
    """Those at work. None of them, where it is the host that overflows."""
    phase: Phase
    parts: Parts
    capacity: float
    place: str

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {n / GIB:.1f}" for name, n in self.parts.items() if n > GIB / 20)
        return (
            f"{' + '.join(self.roles) or 'host memory'}: the {self.phase} phase needs about "
            f"{sum(self.parts.values()) / GIB:.1f} GiB, and {self.place} has "
            f"{self.capacity / GIB:.1f}" + (f" ({parts})" if parts else "")
        )


@dataclass(frozen=True)
class MemoryPlan:
    nodes: Sequence[Node]
    devices: Sequence[Device]
    workloads: Mapping[str, Workload]
    """With every size set, for the roles on GPUs."""
    sizes: Mapping[str, sizing.Sizes]
    """By role: the settings that the plan chose, since the config leaves them open."""
    host_use: HostUse

    @classmethod
    def of(
        cls,
        roles: Mapping[str, WorkersConfig],
        workloads: Mapping[str, Workload],
        nodes: Sequence[Node],
        host_use: HostUse,
        has_gpus: bool = True,
    ) -> Self:
        """`workloads` are of those roles that hold a model. An InputError if GPUs are too few."""
        devices, sized, sizes = lay_out(roles, nodes, has_gpus), dict(workloads), {}
        for role, workload in workloads.items():
            gpus = [each for each in devices if role in each.tenants and each.index is not None]
            if gpus:  # The role's workers are alike, so the one with the least room decides.
                room, gpu = min((_room(role, each), each.node.gpu_memory) for each in gpus)
                sized[role], sizes[role] = sizing.choose(workload, room, gpu)
        chosen = {role: each for role, each in sizes.items() if each}
        return cls(nodes, devices, sized, chosen, host_use)

    def footprint(self, role: str, device: Device) -> Footprint:
        key = role, None if device.index is None else device.node.gpu_memory
        if key not in self._footprints:
            self._footprints[key] = footprint(self.workloads[role], key[1])
        return self._footprints[key]

    @cached_property
    def _footprints(self) -> dict[tuple[str, float | None], Footprint]:
        return {}

    def peak(self, device: Device, phase: Phase) -> tuple[tuple[str, ...], Parts]:
        """The roles whose work it is, and all that the GPU then holds."""
        held = {}
        for role, workers in device.tenants.items():
            own = self.footprint(role, device)
            idle = {} if device.takes_turns else {"idle": own.idle}
            if parts := own.phases.get(phase, idle):
                held[role] = {name: workers * size for name, size in parts.items()}
        # Only in a sync do two roles that take turns hold a GPU together.
        if held and phase != "sync":
            role = max(held, key=lambda each: sum(held[each].values()))
            held = {role: held[role]}
        elif device.takes_turns and len(held) == 1 and "rollout" in held:
            # An engine takes its weights without a turn, so the last holder is still there.
            last = max(
                set(device.tenants) - {"rollout"}, key=lambda r: self.footprint(r, device).idle
            )
            held[last] = self.footprint(last, device).phases["load"]
        total: Parts = {}
        for parts in (*held.values(), {"processes": PROCESS * sum(device.tenants.values())}):
            total |= {name: total.get(name, 0) + size for name, size in parts.items()}
        return tuple(held), total

    def host_peak(self, node: Node, phase: Phase) -> Parts:
        """By role. On the cores, every role stays in memory and one works at a time."""
        held, working = Parts(), Parts()
        for device in (each for each in self.devices if each.node is node):
            for role, workers in device.tenants.items():
                own = self.footprint(role, device)
                resident = own.idle if device.index is None else own.parked * device.takes_turns
                held[role] = held.get(role, 0) + workers * (resident + own.host.get(phase, 0))
                if device.index is None and phase in own.phases:
                    more = sum(own.phases[phase].values()) - own.idle
                    working[role] = working.get(role, 0) + workers * more
        if working:
            busiest = max(working, key=working.__getitem__)
            held[busiest] += working[busiest]
        return held | self.host_use.parts(self.workers_on(node), node.free.get("memory"), phase)

    def workers_on(self, node: Node) -> list[Footprint]:
        """One for each worker that holds a model, and for each further GPU that it spans."""
        return [
            self.footprint(role, device)
            for device in self.devices
            if device.node is node
            for role, workers in device.tenants.items()
            for _ in range(workers)
        ]

    @cached_property
    def overflows(self) -> list[Overflow]:
        """The worst for each role, then for roles that only overflow together, then of a host."""
        found = [*self._full_gpus(), *self._small_shares(), *self._full_hosts()]
        worst: dict[tuple[str, ...], Overflow] = {}
        for each in sorted(found, key=lambda each: each.capacity - sum(each.parts.values())):
            if sum(each.parts.values()) > each.capacity + 1:
                worst.setdefault(each.roles, each)
        kept = [
            o
            for o in worst.values()
            if len(o.roles) < 2 or not any((role,) in worst for role in o.roles)
        ]
        return sorted(kept, key=lambda each: not each.roles)

    @cached_property
    def _distinct_gpus(self) -> list[Device]:
        gpus = (each for each in self.devices if each.index is not None)
        return list({(*d.tenants.items(), d.fraction, d.node.gpu_memory): d for d in gpus}.values())

    def _full_gpus(self) -> list[Overflow]:
        found = []
        for device in self._distinct_gpus:
            place = "its GPU" if device.fraction == 1 else f"its {device.fraction:g} of a GPU"
            for phase in sorted(PHASES, key=lambda each: each == "load"):
                roles, parts = self.peak(device, phase)
                if roles and "idle" not in parts:
                    capacity = device.fraction * device.node.gpu_memory
                    found.append(Overflow(roles, phase, parts, capacity, place))
        return found

    def _small_shares(self) -> list[Overflow]:
        """vLLM does not start unless its share holds the weights and one longest sequence."""
        found = []
        for device in self._distinct_gpus:
            for role in device.tenants:
                workload, gpu = self.workloads[role], device.node.gpu_memory
                config = workload.config
                if isinstance(config, RolloutConfig) and config.memory_share:
                    if "memory_share" in self.sizes.get(role, {}) or not sizing.is_vllm(config):
                        continue
                    least = replace(workload, config=replace(config, memory_share=None))
                    parts, share = footprint(least, gpu).phases["generate"], config.memory_share
                    place = f"its share of {share:g}"
                    found.append(Overflow((role,), "generate", parts, share * gpu, place))
        return found

    def _full_hosts(self) -> list[Overflow]:
        return [
            Overflow((), phase, self.host_peak(node, phase), node.free["memory"], "the node")
            for node in self.nodes
            if "memory" in node.free
            for phase in PHASES
        ]


def _room(role: str, device: Device) -> float:
    """The bytes that one of the role's workers may plan with."""
    size = sizing.FILL * device.fraction * device.node.gpu_memory
    return (size - PROCESS * sum(device.tenants.values())) / device.tenants[role]
