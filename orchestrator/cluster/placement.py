"""Reserving slots on the cluster, as one Ray placement group each.

One group for each slot lets a role grow and shrink without giving up what it has. When a node
dies, Ray moves its groups to another by itself.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.config import WorkersConfig
from actors.errors import InputError, RunError
from orchestrator.plan import placement as plan

_AUTOSCALING_WAIT = 600.0
_SETTLING = 3.0  # Seconds in which Ray learns that resources were given back.
_PLACING = 20.0  # Seconds in which Ray makes a reservation for which there is room.
_MOVING = 90.0  # Seconds in which Ray notices a dead node and moves its groups.


@dataclass(frozen=True)
class Seat:
    strategy: Any
    gpus: list[str]


class Placement:
    def __init__(self, roles: Mapping[str, WorkersConfig], wait_for_nodes: float | None) -> None:
        node_types = _autoscaler_node_types()
        has_gpus = any("GPU" in each for each in (ray.cluster_resources(), *node_types))
        self._pools = plan.colocations(roles, has_gpus)
        self._slots: dict[str, list[Any]] = {pool.name: [] for pool in self._pools}
        usual_wait = _AUTOSCALING_WAIT if node_types else 0.0
        self.wait = usual_wait if wait_for_nodes is None else wait_for_nodes

    def pool(self, role: str) -> plan.Colocation:
        return next(pool for pool in self._pools if role in pool.needs)

    async def reserve(self, workers: Mapping[str, int]) -> None:
        """Add the slots that these sizes need: all of them, or none and an InputError."""
        wanted = [
            pool
            for pool in self._pools
            for _ in range(pool.slots(workers) - len(self._slots[pool.name]))
        ]
        deadline = time.monotonic() + _SETTLING
        while (targets := plan.assign(wanted, nodes := _nodes())) is None:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.5)
        if targets is None and not self.wait:
            raise InputError(plan.shortfall(wanted, nodes))
        groups = [
            ray.util.placement_group(
                [pool.slot],
                "STRICT_PACK",
                _soft_target_node_id=targets[index] if targets else None,
                bundle_label_selector=[pool.labels] if pool.labels else None,
            )
            for index, pool in enumerate(wanted)
        ]
        patience = max(self.wait, _PLACING if targets else 0)
        if not await _placed(groups, patience):
            for group in groups:
                ray.util.remove_placement_group(group)
            raise InputError(f"after {patience:g} s, {plan.shortfall(wanted, nodes)}")
        for pool, group in zip(wanted, groups, strict=True):
            self._slots[pool.name].append(group)

    def trim(self, workers: Mapping[str, int]) -> None:
        """Give back the slots that these sizes do not need."""
        for pool in self._pools:
            while len(self._slots[pool.name]) > pool.slots(workers):
                ray.util.remove_placement_group(self._slots[pool.name].pop())

    async def seat(self, role: str, rank: int) -> Seat:
        pool = self.pool(role)
        index, place = divmod(rank, pool.seats(role))
        slot = self._slots[pool.name][index]
        if not await _placed([slot], patience := max(self.wait, _MOVING)):
            raise RunError(
                f"{role} worker {rank} lost its node, and after {patience:g} s "
                + plan.shortfall([pool], _nodes())
            )
        strategy = PlacementGroupSchedulingStrategy(slot, 0)
        if not (gpus := pool.needs[role].gpus):
            return Seat(strategy, [])
        # Workers are told their devices, and hold none from Ray, so that roles can share them.
        ids = await _gpu_ids.options(num_gpus=pool.gpus, scheduling_strategy=strategy).remote()
        first = int(place * gpus + 1e-9)
        return Seat(strategy, ids[first : first + math.ceil(gpus)])


@ray.remote(num_cpus=0)  # type: ignore[untyped-decorator]
def _gpu_ids() -> list[str]:
    return [str(each) for each in ray.get_gpu_ids()]


async def _placed(groups: list[Any], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while any(ray.util.placement_group_table(group)["state"] != "CREATED" for group in groups):
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.05)
    return True


# Ray has no public call for either of these two.


def _nodes() -> list[plan.Node]:
    free = ray._private.state.available_resources_per_node()
    return [
        plan.Node(node["NodeID"], node["Labels"], free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"]
    ]


def _autoscaler_node_types() -> list[dict[str, float]]:
    config = ray._private.state.state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [dict(group.resources) for group in groups if group.max_count]
