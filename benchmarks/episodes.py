"""What episodes cost beside the policy, which is scripted here. The worker is a Ray actor."""

import asyncio
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import psutil

from actors.environments import EnvironmentConfig
from actors.types.episode import Answer, Ask
from orchestrator.cluster.connect import connect

TOOLS = '''
import asyncio, time

def plain() -> str:
    """Take a second."""
    time.sleep(1)
    return "done"

async def awaited() -> str:
    """Take a second."""
    await asyncio.sleep(1)
    return "done"
'''


class Engine:
    """Answers all that is waiting at once, as a real one batches it."""

    def __init__(self, answers: list[Answer]) -> None:
        self.answers = answers
        self.batches = 0
        self._batch: asyncio.Task[None] | None = None

    async def __call__(self, ask: Ask) -> Answer:
        if self._batch is None or self._batch.done():
            self._batch = asyncio.create_task(asyncio.sleep(0))
            self.batches += 1
        await self._batch
        return self.answers[ask.turn]


def cpu_seconds(worker: psutil.Process) -> float:
    """Of the driver, the worker and the worker's processes."""
    everyone = (psutil.Process(), worker, *worker.children(recursive=True))
    return sum(sum(each.cpu_times()[:2]) for each in everyone)


async def measure(
    name: str,
    folder: Path,
    config: EnvironmentConfig,
    answers: list[Answer],
    *,
    episodes: int,
    steps: int,
) -> None:
    from orchestrator.cluster.ray_cluster import RayCluster
    from tests.environments.playing import seated

    async with seated(folder / name, config, RayCluster({"environment": config}, None)) as table:
        worker = psutil.Process(table.fleet.replicas["environment"].workers[0].process.pid)
        seconds, cpu, batches = [], [], []
        for _ in range(steps):
            engine, used, began = Engine(answers), cpu_seconds(worker), time.perf_counter()
            games = (table.play(engine, seed, agent="adds") for seed in range(episodes))
            endings = await asyncio.gather(*games)
            seconds.append(time.perf_counter() - began)
            cpu.append(cpu_seconds(worker) - used)
            batches.append(engine.batches)
            assert not any(ended.error or ended.counts["bad_calls"] for ended in endings), endings
        memory = sum(each.memory_full_info().pss for each in worker.children(recursive=True))
    print(
        f"{name}, {episodes} episodes of 3 turns: {seconds[0]:.2f} s for the first step, then "
        f"{median(seconds[1:]):.3f} s in {median(batches[1:]):g} batches, "
        f"with {mean(cpu[1:]):.2f} s of CPU; {memory / 2**20:.0f} MiB in processes"
    )


async def main(folder: Path) -> None:
    from tests.environments.playing import HERE, RECIPES, call, say

    (folder / "slow.py").write_text(TOOLS)
    game = EnvironmentConfig(kind="gym", factory=f"{RECIPES}/guess.py:Guess")
    await measure("guessing game", folder, game, [say("0")] * 3, episodes=64, steps=20)
    for tool in ("plain", "awaited"):
        config = EnvironmentConfig(kind="tools", functions=[f"{folder}/slow.py:{tool}"])
        answers = [*[call((tool, {}))] * 2, say("Done.")]
        await measure(f"{tool} tool of 1 s", folder, config, answers, episodes=256, steps=2)
    agent = EnvironmentConfig(kind="agent", function=f"{HERE}/agents.py:run")
    answers = [*[call(("add", {"a": 1}))] * 2, say("1")]
    await measure("agent on openai", folder, agent, answers, episodes=64, steps=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, connect(None):
        asyncio.run(main(Path(scratch)))
