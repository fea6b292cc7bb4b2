"""What the roles need from a cluster, and whether it fits. Needs no Ray."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from actors.config import ModelConfig, RolloutConfig, WorkersConfig

ACCELERATOR = "ray.io/accelerator-type"
_TOKEN_CPU = 0.001  # Ray refuses an empty reservation.


@dataclass(frozen=True)
class Need:
    """What each worker of one role takes."""

    gpus: float
    cpus: float | None
    computes: bool
    """It runs a model, and so can use every core that it gets."""

    @classmethod
    def of(cls, config: WorkersConfig, cluster_has_gpus: bool) -> "Need":
        computes = isinstance(config, ModelConfig | RolloutConfig)
        usual = config.tensor_parallel if isinstance(config, RolloutConfig) else 1
        gpus = usual * (computes and cluster_has_gpus) if config.gpus is None else config.gpus
        return cls(gpus, config.cpus, computes)


@dataclass
class Colocation:
    """The colocated roles of one `group`. Their workers sit in equal slots, each on one node."""

    name: str
    needs: dict[str, Need] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def gpus(self) -> float:
        return max(need.gpus for need in self.needs.values())

    @property
    def shares_gpus(self) -> bool:
        return sum(need.gpus > 0 for need in self.needs.values()) > 1

    @property
    def slot(self) -> dict[str, float]:
        """Roles take turns, so a slot holds the most that any one of them needs."""
        cpus = max((need.cpus or 0) * self.seats(role) for role, need in self.needs.items())
        return {"CPU": cpus or _TOKEN_CPU} | ({"GPU": self.gpus} if self.gpus else {})

    def seats(self, role: str) -> int:
        """How many of the role's workers one slot holds."""
        gpus = self.needs[role].gpus
        return int(self.gpus / gpus + 1e-9) if gpus else 1

    def slots(self, workers: Mapping[str, int]) -> int:
        return max(math.ceil(workers.get(role, 0) / self.seats(role)) for role in self.needs)

    def describe(self, slots: int) -> str:
        labels = "".join(f", {key}={value}" for key, value in self.labels.items())
        return f"{' + '.join(self.needs)}: {slots} x ({_amounts(self.slot)}{labels})"


def colocations(roles: Mapping[str, WorkersConfig], cluster_has_gpus: bool) -> list[Colocation]:
    found: dict[str, Colocation] = {}
    for role, config in roles.items():
        name = f"group {config.group}" if config.group else role
        colocation = found.setdefault(name, Colocation(name))
        colocation.needs[role] = Need.of(config, cluster_has_gpus)
        colocation.labels |= config.labels
        if config.accelerator:
            colocation.labels[ACCELERATOR] = config.accelerator
    return list(found.values())


def colocation_of(role: str, among: Sequence[Colocation]) -> Colocation:
    return next(each for each in among if role in each.needs)


@dataclass
class Node:
    id: str
    labels: Mapping[str, str]
    free: Mapping[str, float]
    gpu_memory: float = 0
    """Bytes of each GPU. 0: it has none, or their size is not known."""


def assign(wanted: Sequence[Colocation], nodes: Sequence[Node]) -> list[str] | None:
    """A node for one slot of each entry, or None if they do not fit.

    The pickiest and largest go first, each to the first node with room, which keeps ranks close.
    """
    free = {node.id: dict(node.free) for node in nodes}
    chosen = {}
    order = sorted(
        enumerate(wanted), key=lambda e: (-len(e[1].labels), -e[1].gpus, -e[1].slot["CPU"])
    )
    for index, colocation in order:
        for node in nodes:
            room = free[node.id]
            if colocation.labels.items() <= node.labels.items() and all(
                room.get(name, 0) + 1e-6 >= amount for name, amount in colocation.slot.items()
            ):
                room.update({name: room[name] - amount for name, amount in colocation.slot.items()})
                chosen[index] = node.id
                break
        else:
            return None
    return [chosen[index] for index in range(len(wanted))]


def shortfall(wanted: Sequence[Colocation], nodes: Sequence[Node]) -> str:
    counts = Counter(colocation.name for colocation in wanted)
    needs = "; ".join(
        colocation.describe(counts[colocation.name])
        for colocation in {p.name: p for p in wanted}.values()
    )
    total: Counter[str] = sum((Counter(colocation.slot) for colocation in wanted), Counter())
    keys = {key for colocation in wanted for key in colocation.labels}
    offers = "; ".join(
        _amounts(node.free) + "".join(f", {k}={v}" for k, v in node.labels.items() if k in keys)
        for node in nodes
    )
    return (
        f"the cluster has no room. Needed: {_amounts(total)} ({needs}). "
        f"Available, node by node: {offers}. "
        "Lower workers, gpus or cpus, or give roles the same `group` so that they take turns."
    )


def _amounts(resources: Mapping[str, float]) -> str:
    shown = (
        (name, round(resources.get(name, 0), 1 if name == "CPU" else 2)) for name in ("GPU", "CPU")
    )
    return ", ".join(f"{amount:g} {name}" for name, amount in shown if amount < math.inf)
