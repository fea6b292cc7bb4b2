"""`kind: gym`: an instance of the user's class for each episode."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from actors.environments.config import EnvironmentConfig
from actors.environments.episode import Episode, Play
from actors.environments.failures import Failure
from actors.environments.processes.pool import Pool, Process, close
from actors.environments.tool_use import converse, read_schemas
from actors.environments.users.functions import Result
from actors.environments.users.gym import Game
from actors.types.transcript import Message, Prompt, Tools


async def load(config: EnvironmentConfig, stack: AsyncExitStack) -> Play:
    return _Gym(await stack.enter_async_context(Pool(Game, config))).play


class _Gym:
    def __init__(self, pool: Pool[Game]) -> None:
        self._pool = pool
        self._tools: Tools | None = None
        self._reading = asyncio.Lock()

    async def play(self, episode: Episode) -> None:
        async with self._pool.lend() as process:
            try:
                prompt, has_tools = await process.call(Game.reset, episode.row, episode.seed)
                await (self._use_methods if has_tools else _take_steps)(episode, process, prompt)
            finally:
                await close(process, episode)

    async def _use_methods(self, episode: Episode, process: Process[Game], prompt: Prompt) -> None:
        async def call(name: str, arguments: dict[str, Any]) -> Result:
            return await process.call(Game.tool, name, arguments)

        async with self._reading:
            if self._tools is None:
                self._tools = await read_schemas(process.call_unhurried(Game.schemas))
        if not self._tools:
            raise Failure("the class has no step method, and no public method to be a tool")
        await converse(episode, prompt, self._tools, call, stateful=True)
        if (reward := await process.call(Game.get_reward)) is not None:
            episode.reward(reward)


async def _take_steps(episode: Episode, process: Process[Game], prompt: Prompt) -> None:
    turn = await episode.ask(None, prompt, episode.row.tools)
    while turn:
        step = await process.call(Game.step, turn.answer.message)
        episode.reward(step.reward)
        if step.ending or episode.out_of_turns:
            episode.reach(step.ending or "max_turns")
            return
        observation = episode.observe(Message(role="user", content=step.observation))
        turn = await episode.ask(turn.number, [observation], episode.row.tools)
