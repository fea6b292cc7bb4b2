import asyncio
import contextlib
import json
import os
import signal
import sys
import tracemalloc
from unittest.mock import patch

import psutil
import pytest

from actors.config import PolicyConfig, ReferenceConfig, RolloutConfig
from actors.environ import GIVEN_GPUS
from actors.errors import DataLost, InputError, RunError
from actors.types.held import hold
from actors.types.trajectory import Key, Request
from orchestrator.clients.queue import RoleQueue, by_key
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Site
from orchestrator.cluster.worker import WorkerLost
from orchestrator.config.schema import JobConfig, RunConfig
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.journal import Journal
from tests.cluster.dummies import Doubler

pytestmark = pytest.mark.usefixtures("cluster")
SLOW_IMPORT = "actors.checksums"  # Nothing else here imports it.


class Client(RoleQueue):
    """A request's `row` is an item for one of the Doubler's methods."""

    def __init__(self, group, method):
        super().__init__(group, method, group.repair)

    async def _call(self, replica, items):
        method, rows = self._activity, [item.row for item in items]
        return by_key(items, await replica.call(lambda role: getattr(role, method)(rows)))


def ask(fleet, method, *items, role="role"):
    requests = [Request(Key(1, 0, index), item, 0) for index, item in enumerate(items)]
    return Client(fleet.replicas[role], method).submit(requests)


@contextlib.asynccontextmanager
async def started(path, loads=True, wait_for_nodes=None, before=None, spares=False, **configs):
    from orchestrator.cluster.ray_cluster import RayCluster

    with RunFolder.open(str(path)) as folder:
        journal = Journal(folder, JobConfig(run=RunConfig(dir=str(path))))
        cluster = RayCluster(configs, wait_for_nodes)
        site = Site(cluster, journal, journal.timeline, journal.logs, folder.mark, 2, spares)
        fleet = Fleet(site, {name: config.workers for name, config in configs.items()})
        for name, config in configs.items():
            add = fleet.add_trainer if name == "policy" else fleet.add_replicas
            add(name, config, lambda config, world: Doubler(config, loads), [SLOW_IMPORT])
        try:
            if before:
                before(folder)
            await fleet.start()
            yield fleet
        finally:
            fleet.stop()


def frozen(**settings):
    return ReferenceConfig(**{"gpus": 0} | settings)


def events(path):
    return [
        json.loads(line)["message"] for line in (path / "events.jsonl").read_text().splitlines()
    ]


def reserved():
    import ray

    return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]


async def gone(pid):
    for _ in range(300):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return True
        await asyncio.sleep(0.1)
    return False


async def test_results_keep_their_order_across_workers_and_resizes(tmp_path):
    async with started(tmp_path, role=frozen(workers=2)) as fleet:
        results = await ask(fleet, "double", 1, 2, 3, 4)
        assert [number for number, _ in results] == [2, 4, 6, 8]
        first, second = results[0][1], results[2][1]
        assert first != second
        await fleet.replicas["role"].resize(1)
        assert await ask(fleet, "double", 5, 6) == [(10, first), (12, first)]
        assert await gone(second)


async def test_held_values_bypass_the_driver_outlive_their_worker_and_may_be_lost(tmp_path):
    import ray

    from orchestrator.cluster.ray_store import pack, unpack

    async with started(tmp_path, role=frozen(workers=2)) as fleet:
        maker, reader = fleet.replicas["role"].workers
        # One node cannot die here. What a worker owns is lost with it, and Ray says the same.
        rest, parcel = pack(hold([b"ab"]))
        (owned,) = await maker._actor.__ray_call__.remote(lambda _: [ray.put(parcel)])
        (orphan,) = unpack(rest, owned)
        tracemalloc.start()
        small, large = await maker.call(lambda _: hold([b"ab", bytes(2**24)]))
        maker.kill()
        assert await gone(maker.process.pid)
        joined = large.then(bytes.__add__, small)
        assert await reader.call(lambda _: (len(x := joined.get()), x[-3:])) == (2**24 + 2, b"\0ab")
        assert await small.fetch() == b"ab"
        assert tracemalloc.get_traced_memory()[1] < 2**23
        tracemalloc.stop()

        async def keep_reading():  # Ray takes a moment to free it.
            while await reader.call(lambda _: orphan.get()):
                await asyncio.sleep(0.05)

        with pytest.raises(DataLost):
            await keep_reading()
        assert reader.ready


async def test_a_dead_worker_is_replaced_and_its_work_redone(tmp_path):
    async with started(tmp_path, role=frozen()) as fleet:
        marker = str(tmp_path / "died")
        assert await ask(fleet, "die_once", marker) == [marker]
    assert events(tmp_path) == ["role worker 0 died; replaced"]


async def test_a_spare_takes_over_with_its_imports_done_on_the_same_gpu(tmp_path):
    async def spare():
        return await group._standby._processes[0]

    async def after_a_kill():
        os.kill(group.workers[0].process.pid, signal.SIGKILL)
        return (await ask(fleet, "double", 1))[0][1]

    async with started(tmp_path, spares=True, role=frozen(gpus=1)) as fleet:
        group, gpus = fleet.replicas["role"], await devices(fleet, "role")
        first = await spare()
        assert await first.ask(lambda host: SLOW_IMPORT in sys.modules and not vars(host))
        assert await after_a_kill() == first.process.pid
        assert await devices(fleet, "role") == gpus

        os.kill(dead := (await spare()).process.pid, signal.SIGKILL)
        assert await after_a_kill() not in (dead, first.process.pid)
        last = await spare()
        group.stop()
        assert await gone(last.process.pid)
    assert events(tmp_path) == ["role worker 0 died; replaced"] * 2


async def test_a_stopped_worker_is_killed_at_its_deadline(tmp_path):
    async with started(tmp_path, role=frozen(timeout=5)) as fleet:
        os.kill(pid := fleet.replicas["role"].workers[0].process.pid, signal.SIGSTOP)
        assert (await ask(fleet, "double", 4))[0][0] == 8
        assert await gone(pid)
    assert events(tmp_path) == ["role worker 0 gave no answer in 5 s; replaced"]


async def test_a_failure_that_repeats_ends_with_the_original_error(tmp_path):
    async with started(tmp_path, role=frozen()) as fleet:
        with pytest.raises(
            RunError, match=r"role worker 0 raised KeyError: 'always' \(attempts: 3"
        ):
            await ask(fleet, "fail", 1)


async def test_running_out_of_memory_halves_the_token_budget(tmp_path):
    async with started(tmp_path, role=frozen(micro_batch_tokens=4096)) as fleet:
        assert await ask(fleet, "allocate", 0) == [1024]


async def test_memory_that_never_suffices_ends_with_advice(tmp_path):
    async with started(tmp_path, role=frozen(micro_batch_tokens=2**20)) as fleet:
        with pytest.raises(
            RunError,
            match=r"role worker 0 ran out of memory in its allocate phase.*MemoryError.*"
            r"role\.micro_batch_tokens below 262144, set role\.quantize",
        ):
            await ask(fleet, "allocate", 0)


async def test_each_node_is_asked_for_the_size_of_its_gpus():
    from orchestrator.cluster import survey
    from orchestrator.cluster.ray_cluster import RayCluster

    driver = os.getpid()
    with patch.object(survey, "_smallest_gpu", lambda: 7 * (os.getpid() != driver)):
        (node,) = RayCluster({}, 0).nodes()
    assert node.gpu_memory == 7
    assert node.free["memory"] > 0


async def test_a_plan_that_cannot_fit_is_refused_and_reserves_nothing(tmp_path):
    roles = {"policy": PolicyConfig(workers=4), "rollout": RolloutConfig(tensor_parallel=2)}
    with pytest.raises(InputError, match=r"Needed: 6 GPU.*Available, node by node: 4 GPU, 2 CPU"):
        async with started(tmp_path, **roles):
            pass
    with pytest.raises(InputError, match=r"after 1 s.*accelerator-type=H100"):
        async with started(tmp_path, wait_for_nodes=1, role=frozen(accelerator="H100")):
            pass
    assert not reserved()


async def test_a_plan_waits_for_room_when_told_to(tmp_path):
    async def second():
        async with started(tmp_path / "b", wait_for_nodes=120, role=frozen(cpus=2)) as fleet:
            return await ask(fleet, "double", 1)

    async with started(tmp_path / "a", role=frozen(cpus=2)):
        waiting = asyncio.create_task(second())
        await asyncio.sleep(5)
        assert not waiting.done()
    assert (await waiting)[0][0] == 2


async def test_an_error_while_loading_names_the_role(tmp_path):
    with pytest.raises(
        RunError, match="while loading, role worker 0 raised ValueError: no such layer"
    ):
        async with started(tmp_path, loads=False, role=frozen()):
            pass


async def test_a_trainer_that_does_not_see_the_run_folder_is_refused(tmp_path):
    def hide(folder):
        folder.mark[0].unlink()

    with pytest.raises(InputError, match=r"run.dir: policy worker 0, on 127.0.0.1, does not see"):
        async with started(tmp_path, before=hide, policy=PolicyConfig(gpus=0)):
            pass


async def devices(fleet, role):
    workers = fleet.groups[role].workers
    return [(await worker.call(lambda own: own.devices([0])))[0] for worker in workers]


async def test_separate_groups_get_disjoint_gpus(tmp_path):
    roles = {"rollout": RolloutConfig(tensor_parallel=2), "policy": PolicyConfig()}
    async with started(tmp_path, **roles, halves=frozen(gpus=0.5, workers=2)) as fleet:
        (engine,), (policy,) = await devices(fleet, "rollout"), await devices(fleet, "policy")
        first, second = await devices(fleet, "halves")
    assert len(engine) == 2
    assert first == second
    assert sorted(engine + policy + first) == ["0", "1", "2", "3"]


async def test_a_shared_group_gets_the_same_gpus(tmp_path):
    roles = {
        "reference": frozen(gpus=2, group="all", workers=2),
        "policy": PolicyConfig(workers=4, group="all"),
    }
    async with started(tmp_path, **roles) as fleet:
        wide, ranks = await devices(fleet, "reference"), await devices(fleet, "policy")
    assert wide == [ranks[0] + ranks[1], ranks[2] + ranks[3]]
    assert len({gpu for (gpu,) in ranks}) == 4


async def test_roles_that_share_a_gpu_take_turns_and_make_room(tmp_path):
    log = tmp_path / "turns"
    roles = {name: frozen(gpus=1, group="all", model=name, template=str(log)) for name in "ab"}
    async with started(tmp_path, **roles) as fleet:
        await asyncio.gather(*(ask(fleet, "work", log, role=n) for n in "aab"))
    assert log.read_text().splitlines() == [
        "a sleep",  # So that b can load.
        *("b sleep", "a wake", "a begin", "a end", "a begin", "a end"),
        *("a sleep", "b wake", "b begin", "b end"),
    ]


async def test_processes_start_side_by_side_though_their_roles_load_in_turn(tmp_path):
    from orchestrator.cluster.ray_cluster import RayCluster

    everyone, genuine = asyncio.Barrier(3), RayCluster.spawn

    async def spawn(*args):
        await asyncio.wait_for(everyone.wait(), 10)
        return await genuine(*args)

    roles = {"rollout": RolloutConfig(group="all"), "b": frozen(gpus=1, group="all", workers=2)}
    with patch.object(RayCluster, "spawn", spawn):
        async with started(tmp_path, **roles) as fleet:
            assert all(group.whole for group in fleet.groups.values())


@pytest.mark.parametrize("sharing", [{"gpus": 0.5}, {"group": "all"}])
async def test_an_engine_on_a_shared_gpu_loads_after_the_other_roles(tmp_path, sharing):
    slow = ReferenceConfig(**sharing, revision="1")
    async with started(tmp_path, rollout=RolloutConfig(**sharing), reference=slow) as fleet:
        (engine,), (other,) = (group.workers for group in fleet.groups.values())
        assert await engine.call(lambda own: own.loaded) > await other.call(lambda own: own.loaded)
        assert await engine.call(lambda _: os.environ[GIVEN_GPUS]) == "1"


async def test_a_worker_that_dies_on_waking_is_replaced(tmp_path):
    fragile = frozen(gpus=1, group="all", terminator=str(tmp_path / "died"))
    async with started(tmp_path, role=fragile, b=frozen(gpus=1, group="all")) as fleet:
        assert (await ask(fleet, "double", 1))[0][0] == 2
    assert events(tmp_path) == ["role worker 0 died; replaced"]


async def test_a_call_outlasts_the_timeout_for_as_long_as_it_makes_progress(tmp_path):
    async with started(tmp_path, role=frozen(timeout=3)) as fleet:
        [worker] = fleet.replicas["role"].workers
        assert await ask(fleet, "take", [0.5] * 14) == [worker.process.pid]
        with pytest.raises(WorkerLost, match="gave no answer in 3 s"):
            await worker.call(lambda role: role.take([[0.5, 600]]))
        assert await gone(worker.process.pid)
