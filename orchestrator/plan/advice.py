"""What would make a run fit. Each suggestion has been through the plan itself."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

from actors.config import FrozenConfig, LoraConfig, RolloutConfig, TrainerConfig, WorkersConfig
from actors.errors import InputError
from orchestrator.plan.fitting import MemoryPlan, Overflow
from orchestrator.plan.hardware import GPUS
from orchestrator.plan.host import HostUse
from orchestrator.plan.memory import Workload
from orchestrator.plan.placement import Node

Change = tuple[str, dict[str, Any]]
"""A role, and settings of it that change together."""
_MOST_CHANGES, _MOST_WAYS, _RANK = 3, 3, 16
_WIDEST_SPLIT, _LONG = 8, 2048


def advise(
    roles: Mapping[str, WorkersConfig],
    workloads: Mapping[str, Workload],
    nodes: Sequence[Node],
    host_use: HostUse,
    has_gpus: bool = True,
) -> str:
    """For a plan that overflows. Settings are written as overrides."""
    run = _Run(roles, workloads, nodes, host_use, has_gpus)
    ways = [*run.without_host_use(), *map(_overrides, islice(run.remedies(), _MOST_WAYS))]
    if ways := ways[:_MOST_WAYS]:
        return "By the same estimate, it fits with: " + "\n  or with: ".join(ways)
    own = min((node.gpu_memory for node in nodes if node.gpu_memory), default=math.inf)
    larger = {
        f"{factor * len(nodes)} such nodes": [
            replace(node, id=f"{node.id}/{copy}") for copy in range(factor) for node in nodes
        ]
        for factor in (2, 4)
    } | {
        f"{kind} GPUs": [replace(node, gpu_memory=size) for node in nodes]
        for kind, size in GPUS.items()
        if size > 1.1 * own
    }
    for name, others in larger.items():
        if (way := next(replace(run, nodes=others).remedies(), None)) is not None:
            settings = f", with: {_overrides(way)}" if way else ""
            return f"No usual setting makes it fit here. It fits on {name}{settings}"
    return "No usual setting makes it fit. Use a smaller model, or shorter prompts and responses"


@dataclass(frozen=True)
class _Run:
    roles: Mapping[str, WorkersConfig]
    workloads: Mapping[str, Workload]
    nodes: Sequence[Node]
    host_use: HostUse
    has_gpus: bool

    def without_host_use(self) -> Iterator[str]:
        """What makes it fit at the price of a slower recovery."""
        lighter = {
            "run.warm_spares=false": replace(self.host_use, warm_spares=False),
            "checkpoint.in_memory=never": replace(self.host_use, in_memory="never"),
        }
        yield from (
            k for k, use in lighter.items() if replace(self, host_use=use)._overflows() == []
        )

    def remedies(self) -> Iterator[list[Change]]:
        """Changes after which nothing overflows. The mildest come first."""
        if not (overflows := self._overflows()):
            yield from [] if overflows is None else [[]]
            return
        for changes in islice(self._cures(overflows), _MOST_WAYS):
            if (rest := next(self._after(changes).remedies(), None)) is not None:
                yield [*changes, *rest]

    def _cures(self, overflows: list[Overflow]) -> Iterator[Sequence[Change]]:
        """Of the first overflow. None has a change that it could do without."""
        first, *others = (each.roles for each in overflows)
        options = [(role, each) for role in first or self.workloads for each in self._options(role)]
        found: list[Sequence[Change]] = []
        for count in range(1, _MOST_CHANGES + 1):
            for changes in combinations(options, count):
                keys = [(role, key) for role, settings in changes for key in settings]
                if len(set(keys)) < len(keys) or any(_implies(changes, each) for each in found):
                    continue
                left = self._after(changes)._overflows()
                # Once a role fits alone, it may show that it does not fit beside another.
                if left is not None and all(
                    each.roles in others or len(each.roles) > len(first) > 0 for each in left
                ):
                    found.append(changes)
                    yield changes

    def _options(self, role: str) -> Iterator[dict[str, Any]]:
        """Those that leave the training as it is come first."""
        config = self.workloads[role].config
        sizes = ("micro_batch_tokens", "memory_share", "max_sequences")
        yield from ({key: None} for key in sizes if getattr(config, key, None))
        gpus = int(sum(node.free.get("GPU", 0) for node in self.nodes))
        counts = [n for n in sorted({*(2**power for power in range(1, 13)), gpus}) if 1 < n <= gpus]
        if 0 < (config.gpus or 1) < 1:
            yield {"gpus": 1}
        if isinstance(config, TrainerConfig):
            yield from [{"gradient_checkpointing": True}] * (not config.gradient_checkpointing)
            yield from ({"zero_stage": stage} for stage in (2, 3) if stage > config.zero_stage)
            yield from (
                {"sequence_parallel": count}
                for count in range(config.sequence_parallel + 1, _WIDEST_SPLIT + 1)
                if self.workloads[role].shape.splits % count == 0 and self._is_long(role)
            )
            yield from ({"workers": count} for count in counts if count > config.workers)
            yield from [{"offload": "optimizer"}] * (config.offload == "none" and self.has_gpus)
            yield from [{"lora": LoraConfig(rank=_RANK)}] * (config.lora is None)
        if isinstance(config, FrozenConfig):
            alone = {"group": None} if config.group else {}
            yield from ({"gpus": n} | alone for n in counts[:3] if n > (config.gpus or 1))
            if not self.workloads[role].shape.bits:
                yield from ({"quantize": bits} | alone for bits in ("8bit", "4bit"))
        if isinstance(config, RolloutConfig):
            for n in counts[:3]:
                if n > config.tensor_parallel and self.workloads[role].shape.heads % n == 0:
                    workers = max(config.workers * config.tensor_parallel // n, 1)
                    fewer = {"workers": workers} if workers != config.workers else {}
                    yield {"tensor_parallel": n} | fewer | ({"gpus": n} if config.gpus else {})
        elif config.dtype == "fp32":
            yield {"dtype": "bf16"}

    def _is_long(self, role: str) -> bool:
        """Otherwise a smaller micro-batch saves as much as a split, and costs no exchanges."""
        return self.workloads[role].longest > _LONG

    def _after(self, changes: Sequence[Change]) -> "_Run":
        roles, workloads = dict(self.roles), dict(self.workloads)
        for role, settings in changes:
            workload = workloads[role]
            config, shape = replace(workload.config, **settings), workload.shape
            if "lora" in settings:
                added = _RANK * shape.adapter
                shape = replace(shape, trained=added, parameters=shape.parameters + added)
            dtype = settings.get("dtype", workload.dtype)
            roles[role] = config
            workloads[role] = replace(workload, config=config, shape=shape, dtype=dtype)
        return replace(self, roles=roles, workloads=workloads)

    def _overflows(self) -> list[Overflow] | None:
        """None if the config is refused, or the cluster has too few GPUs for it."""
        if any(any(config.problems()) for config in self.roles.values()):
            return None
        try:
            plan = MemoryPlan.of(
                self.roles, self.workloads, self.nodes, self.host_use, self.has_gpus
            )
        except InputError:
            return None
        return plan.overflows


def _implies(changes: Sequence[Change], known: Sequence[Change]) -> bool:
    """Whether they set all that the known ones set, to whatever values."""
    keys = [{(role, *settings) for role, settings in each} for each in (changes, known)]
    return keys[0] >= keys[1]


def _overrides(changes: Sequence[Change]) -> str:
    written = {}
    for role, settings in changes:
        for key, value in settings.items():
            if isinstance(value, LoraConfig):
                key, value = "lora.rank", value.rank
            name = key if role == "model" else f"{role}.{key}"
            written[name] = "null" if value is None else str(value).lower()
    return " ".join(f"{name}={value}" for name, value in written.items())
