"""Reserving slots on the cluster, as one Ray placement group each.

One group for each slot lets a role grow and shrink without giving up what it has. When a node
dies, Ray moves its groups to another by itself.
"""

import asyncio
import math
import time
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.config import WorkersConfig
from actors.errors import InputError, RunError
from orchestrator.cluster.ray_worker import RayWorker
from orchestrator.cluster.survey import with_gpu_memory
from orchestrator.plan import placement as plan

_AUTOSCALING_WAIT = 600.0
_SETTLING = 3.0  # Seconds in which Ray learns that resources were given back.
_PLACING = 20.0  # Seconds in which Ray makes a reservation for which there is room.
_MOVING = 90.0  # Seconds in which Ray notices a dead node and moves its groups.


T = TypeVar("T")


class RayCluster:
    def __init__(self, roles: Mapping[str, WorkersConfig], wait_for_nodes: float | None) -> None:
        node_types = _autoscaler_node_types()
        has_gpus = any("GPU" in each for each in (ray.cluster_resources(), *node_types))
        self.colocations = plan.colocations(roles, has_gpus)
        self._slots: dict[str, list[Any]] = {colocation.name: [] for colocation in self.colocations}
        usual_wait = _AUTOSCALING_WAIT if node_types else 0.0
        self._wait = usual_wait if wait_for_nodes is None else wait_for_nodes

    def run(self, driver: Coroutine[Any, Any, T]) -> T:
        return asyncio.run(driver)

    def nodes(self) -> list[plan.Node]:
        return with_gpu_memory(_nodes())

    async def reserve(self, workers: Mapping[str, int]) -> None:
        wanted = [
            colocation
            for colocation in self.colocations
            for _ in range(colocation.slots(workers) - len(self._slots[colocation.name]))
        ]
        deadline = time.monotonic() + _SETTLING
        while (targets := plan.assign(wanted, nodes := _nodes())) is None:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.5)
        if targets is None and not self._wait:
            raise InputError(plan.shortfall(wanted, nodes))
        groups = [
            ray.util.placement_group(
                [colocation.slot],
                "STRICT_PACK",
                _soft_target_node_id=targets[index] if targets else None,
                bundle_label_selector=[colocation.labels] if colocation.labels else None,
            )
            for index, colocation in enumerate(wanted)
        ]
        patience = max(self._wait, _PLACING if targets else 0)
        if not await _placed(groups, patience):
            for group in groups:
                ray.util.remove_placement_group(group)
            raise InputError(f"after {patience:g} s, {plan.shortfall(wanted, nodes)}")
        for colocation, group in zip(wanted, groups, strict=True):
            self._slots[colocation.name].append(group)

    def trim(self, workers: Mapping[str, int]) -> None:
        for colocation in self.colocations:
            while len(self._slots[colocation.name]) > colocation.slots(workers):
                ray.util.remove_placement_group(self._slots[colocation.name].pop())

    async def spawn(self, role: str, rank: int, timeout: float) -> RayWorker[Any]:
        colocation = plan.colocation_of(role, self.colocations)
        index, place = divmod(rank, colocation.seats(role))
        slot = self._slots[colocation.name][index]
        if not await _placed([slot], patience := max(self._wait, _MOVING)):
            raise RunError(
                f"{role} worker {rank} lost its node, and after {patience:g} s "
                + plan.shortfall([colocation], _nodes())
            )
        strategy = PlacementGroupSchedulingStrategy(slot, 0)
        if not (gpus := colocation.needs[role].gpus):
            return RayWorker(role, rank, [], strategy, timeout)
        # Workers are told their devices, and hold none from Ray, so that roles can share them.
        ids = await _gpu_ids.options(
            num_gpus=colocation.gpus, scheduling_strategy=strategy
        ).remote()
        first = int(place * gpus + 1e-9)
        return RayWorker(role, rank, ids[first : first + math.ceil(gpus)], strategy, timeout)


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
