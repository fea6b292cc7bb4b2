"""Playing episodes against a scripted policy, with a real worker and its real processes."""

import asyncio
import contextlib
from pathlib import Path

from actors.environments import EnvironmentConfig
from actors.types.episode import Answer
from actors.types.trajectory import Key
from actors.types.transcript import Row
from orchestrator.clients.environment import EnvironmentClient
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Site
from orchestrator.cluster.in_process import InProcessCluster
from orchestrator.config.schema import JobConfig, RunConfig
from orchestrator.config.typed import build
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.journal import Journal

HERE = Path(__file__).parent
RECIPES = HERE.parents[1] / "configs"


def say(text):
    return Answer({"role": "assistant", "content": text}, prompt_tokens=11, actions=3)


def call(*calls, malformed=None):
    """Each call is (name, arguments)."""
    made = [
        {"type": "function", "id": f"id{i}", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    parts = {"tool_calls": made} if made else {}
    return Answer({"role": "assistant", "content": "", **parts}, malformed=malformed)


class Script:
    """A policy with an answer for each turn, and the last one for ever after."""

    def __init__(self, *answers):
        self.answers = [say(each) if isinstance(each, str) else each for each in answers]
        self.asks = []

    async def __call__(self, ask):
        self.asks.append(ask)
        return self.answers[min(ask.turn, len(self.answers) - 1)]

    @property
    def observed(self):
        """The text of every message after the prompt."""
        return [m["content"] for ask in self.asks if ask.after is not None for m in ask.observed]

    @property
    def shape(self):
        return [(ask.turn, ask.after) for ask in self.asks]


class Table:
    def __init__(self, fleet, config):
        self.fleet, self.warnings = fleet, []
        in_process = isinstance(fleet.cluster, InProcessCluster)
        self.client = EnvironmentClient(fleet, config, in_process, self.warnings.append)

    def play(self, policy, seed=0, prompt="Go.", **columns):
        playing = self.client.play(Key(1, seed, 0), Row(prompt, columns), seed, policy)
        return asyncio.ensure_future(playing)


@contextlib.asynccontextmanager
async def seated(path, config, cluster):
    with RunFolder.open(str(path)) as folder:
        journal = Journal(folder, JobConfig(run=RunConfig(dir=str(path))))
        site = Site(cluster, journal, journal.timeline, journal.logs, folder.mark, max_retries=2)
        fleet = Fleet(site, {"environment": config.workers})
        table = Table(fleet, config)
        try:
            await fleet.start()
            yield table
        finally:
            table.client.clear()
            await fleet.close()
            fleet.stop()


def run(path, test, **settings):
    """Run `async def test(table)` on an environment in this process."""
    config = build(EnvironmentConfig, settings)
    cluster = InProcessCluster({"environment": config})

    async def driver():
        async with seated(path / "run", config, cluster) as table, asyncio.timeout(120):
            return await test(table)

    return cluster.run(driver())


def played(path, *policies, columns=None, **settings):
    """How each policy's episode ended, when all are played at once."""

    async def test(table):
        return await asyncio.gather(*(table.play(each, **columns or {}) for each in policies))

    return run(path, test, **settings)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def counted(ended):
    return {key: count for key, count in ended.counts.items() if count}
