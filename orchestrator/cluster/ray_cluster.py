"""Reserving slots on the cluster, as one Ray placement group each.

One group for each slot lets a role grow and shrink without giving up what it has. When a node
dies, Ray moves its groups to another by itself.
"""

import asyncio
import gc
import math
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.config import WorkersConfig
from actors.errors import InputError, RunError
from orchestrator.cluster.ray_worker import RayWorker
from orchestrator.cluster.survey import with_gpu_memory
from orchestrator.plan import placement as plan
from orchestrator.plan.joining import join

_SETTLING = 3.0  # Seconds in which Ray learns that resources were given back.
_PLACING = 20.0  # Seconds in which Ray makes a reservation for which there is room.
_MOVING = 90.0  # Seconds in which Ray notices a dead node and moves its groups.


T = TypeVar("T")


class RayCluster:
    def __init__(self, roles: Mapping[str, WorkersConfig], wait_for_nodes: float | None) -> None:
        has_gpus = "GPU" in ray.cluster_resources()
        self.colocations = plan.colocations(roles, has_gpus)
        self._slots: dict[str, list[Any]] = {colocation.name: [] for colocation in self.colocations}
        self._wait = wait_for_nodes or 0.0
        # Ray does not tell whether a cluster autoscales, or which nodes it could add.
        self._on_cpus_for_now = [
            name
            for name, each in roles.items()
            if plan.Need.of(each, has_gpus) != plan.Need.of(each, True)
        ]

    def warn_of_cpus(self, warn: Callable[[str, str], None]) -> None:
        """For a cluster that other nodes may join."""
        if self._on_cpus_for_now:
            warn(
                "no GPU node",
                "no node of the cluster has a GPU now, so these roles run on CPUs: "
                f"{', '.join(self._on_cpus_for_now)}. If it adds GPU nodes on demand, set gpus for "
                "each, and run.wait_for_nodes. If CPUs are meant, set gpus=0",
            )

    def run(self, driver: Coroutine[Any, Any, T]) -> T:
        # Searching imports and young samples for cycles took a quarter of the driver's time.
        gc.freeze()
        gc.set_threshold(200_000)
        try:
            return asyncio.run(driver)
        finally:
            gc.unfreeze()  # Or triton's objects outlive the exit, and it prints them all as leaks.

    def nodes(self) -> list[plan.Node]:
        return with_gpu_memory(_nodes())

    def admit(self, role: str, config: WorkersConfig) -> None:
        colocation = join(self.colocations, role, config, "GPU" in ray.cluster_resources())
        self._slots.setdefault(colocation.name, [])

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
            shortfall = plan.shortfall(wanted, nodes)
            raise InputError(f"{shortfall} If the cluster autoscales, set run.wait_for_nodes.")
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
        try:
            if not await _placed(groups, patience):
                raise InputError(f"after {patience:g} s, {plan.shortfall(wanted, nodes)}")
        except BaseException:
            for group in groups:
                ray.util.remove_placement_group(group)
            raise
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


def _nodes() -> list[plan.Node]:
    free = ray._private.state.available_resources_per_node()  # Ray has no public call for it.
    return [
        plan.Node(node["NodeID"], node["Labels"], free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"]
    ]
