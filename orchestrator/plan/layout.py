"""Which workers hold memory on which GPU and host."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from actors.config import WorkersConfig
from actors.errors import InputError
from orchestrator.plan.placement import Colocation, Node, assign, colocations, shortfall


@dataclass(frozen=True)
class Device:
    """A GPU, the part of one that a colocation has, or a node's cores."""

    node: Node
    index: int | None
    """Among the GPUs that the run has on the node. None: the cores."""
    fraction: float
    tenants: Mapping[str, int]
    """How many workers of each role it holds."""
    takes_turns: bool = False
    """Only the role at work has its tensors there. The others' wait on the host."""


def lay_out(
    roles: Mapping[str, WorkersConfig], nodes: Sequence[Node], has_gpus: bool
) -> list[Device]:
    """As the cluster reserves slots and seats workers in them. An InputError if there are few."""
    workers = {role: config.workers for role, config in roles.items()}
    slots = [(c, n) for c in colocations(roles, has_gpus) for n in range(c.slots(workers))]
    wanted = [colocation for colocation, _ in slots]
    if (chosen := assign(wanted, nodes)) is None:
        raise InputError(shortfall(wanted, nodes))
    by_id, taken, devices = {node.id: node for node in nodes}, dict.fromkeys(chosen, 0.0), []
    placed = sorted(zip(slots, chosen, strict=True), key=lambda entry: -entry[0][0].gpus)
    for (colocation, number), node in placed:
        for gpu, tenants in _seated(colocation, number, workers).items():
            if gpu is None:
                devices.append(Device(by_id[node], None, 1, tenants))
            else:
                index, fraction = int(taken[node] + 1e-6) + gpu, min(colocation.gpus, 1)
                turns = colocation.shares_gpus and len(tenants) > 1
                devices.append(Device(by_id[node], index, fraction, tenants, turns))
        taken[node] += colocation.gpus
    return devices


def _seated(
    colocation: Colocation, slot: int, workers: Mapping[str, int]
) -> dict[int | None, Counter[str]]:
    """The workers on each of the slot's GPUs, and on its cores. Those without a model are not."""
    tenants: dict[int | None, Counter[str]] = {}
    for role, need in colocation.needs.items():
        seats = colocation.seats(role)
        for place in range(min(seats, workers[role] - slot * seats) if need.computes else 0):
            first = int(place * need.gpus + 1e-9)
            gpus: Sequence[int | None] = range(first, first + math.ceil(need.gpus))
            for gpu in gpus or [None]:
                tenants.setdefault(gpu, Counter())[role] += 1
    return tenants
