import asyncio
import os
import signal

import psutil

from actors.environments import EnvironmentConfig
from tests.cluster.conftest import cluster  # noqa: F401
from tests.environments.playing import HERE, counted, say, seated, until
from tests.runs import survivors


def test_a_killed_workers_episodes_are_played_again_while_the_others_go_on(cluster, tmp_path):  # noqa: F811
    cluster.submit(_run, tmp_path).result(300)


def _run(path):
    asyncio.run(_kill_and_resize(path))


async def _kill_and_resize(path):
    from orchestrator.cluster.ray_cluster import RayCluster

    config = EnvironmentConfig(kind="gym", factory=f"{HERE}/games.py:Obedient", workers=2)
    asks, go, log = [], asyncio.Event(), path / "log"

    async def policy(ask):
        asks.append(ask.turn)
        if ask.turn:
            await go.wait()
        return say("win" if ask.turn else "a")

    async with seated(path / "run", config, RayCluster({"environment": config}, None)) as table:
        group = table.fleet.replicas["environment"]
        games = [table.play(policy, seed, log=str(log)) for seed in range(6)]
        await until(lambda: asks.count(1) == 6)
        victim = psutil.Process(group.workers[0].process.pid)
        orphans = victim.children(recursive=True)
        os.kill(victim.pid, signal.SIGKILL)
        await until(lambda: asks.count(1) == 9)
        await until(lambda: log.read_text().count("close") == 3)
        assert not await asyncio.to_thread(survivors, orphans)

        # It is replaced with episodes under way, and a resize waits for those.
        await until(lambda: group.whole and group.workers[0].phase == "play")
        shrinking = asyncio.create_task(group.resize(1))
        await asyncio.sleep(0.1)
        assert len(group.workers) == 2
        go.set()
        endings = await asyncio.gather(*games)
        assert [ended.rewards for ended in endings] == [{0: 0.25, 1: 1}] * 6
        assert [counted(ended) for ended in endings] == [{"replays": 1}, {}] * 3
        await shrinking
        assert len(group.workers) == 1
        assert (await table.play(policy)).rewards == {0: 0.25, 1: 1}
