"""`kind: tools`: the user's functions, and an MCP server's tools."""

import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from actors.environments.config import EnvironmentConfig
from actors.environments.episode import Episode, Play
from actors.environments.failures import Failure, Overran
from actors.environments.processes.pool import Pool
from actors.environments.tool_use import converse, read_schemas
from actors.environments.users.functions import Functions, Result
from actors.errors import InputError
from actors.types.transcript import Tools


async def load(config: EnvironmentConfig, stack: AsyncExitStack) -> Play:
    tools: list[dict[str, Any]] = []
    callers: dict[str, Callable[[str, dict[str, Any], int], Awaitable[Result]]] = {}
    problems = []
    if config.functions:
        try:
            pool = await stack.enter_async_context(Pool(Functions, config))
            tools += await _schemas(pool)
            callers |= dict.fromkeys(_names(tools), partial(_call_function, pool))
        except InputError as error:
            problems.append(str(error))
    if config.mcp_command or config.mcp_url:
        from actors.environments.mcp_server import McpServer

        try:
            server = await stack.enter_async_context(McpServer(config))
            tools += server.tools
            callers |= dict.fromkeys(_names(server.tools), lambda *call: server.call(*call[:2]))
        except InputError as error:
            problems.append(str(error))
    problems += [
        f"environment.functions: two tools are named {name!r}. Rename one"
        for name, count in Counter(_names(tools)).items()
        if count > 1
    ]
    if problems:
        raise InputError.listing(problems)

    async def play(episode: Episode) -> None:
        seeds = random.Random(episode.seed)

        async def call(name: str, arguments: dict[str, Any]) -> Result:
            try:
                result = await callers[name](name, arguments, seeds.getrandbits(32))
            except Overran:
                episode.counts["timeouts"] += 1
                result = Result.error(f"{name} was stopped after {config.deadline:g} s")
            if result.failed:
                told = f"environment: a call of {name} gave {result.text!r:.300}"
                episode.tell(f"tool {name}", f"{told}. The policy reads that, and goes on")
            return result

        await converse(episode, episode.row.prompt, tools, call, stateful=False)

    return play


async def _schemas(pool: Pool[Functions]) -> Tools:
    try:
        async with pool.lend() as process:
            tools = await read_schemas(process.call_unhurried(Functions.schemas))
            await process.stop()  # It has imported transformers, and is large.
            return tools
    except Failure as failure:
        raise InputError(f"environment.functions: {failure}") from None


async def _call_function(
    pool: Pool[Functions], name: str, arguments: dict[str, Any], seed: int
) -> Result:
    """A function holds no state of an episode, so a call takes any process that is free."""
    async with pool.lend() as process:
        return await process.call(Functions.tool, name, arguments, seed)


def _names(tools: Tools) -> list[str]:
    return [tool["function"]["name"] for tool in tools]
