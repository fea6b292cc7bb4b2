"""The tools of an MCP server. A worker's episodes share one connection to it."""

import asyncio
import json
import os
import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from mcp import Client, MCPError, StdioServerParameters
from mcp.client.oauth import BearerAuth
from mcp.client.stdio import stdio_client
from mcp_types import CONNECTION_CLOSED, CallToolResult, TextContent

from actors.environments.config import EnvironmentConfig
from actors.environments.failures import Failure, Overran
from actors.environments.stderr_tail import StderrTail
from actors.environments.users.functions import Result
from actors.errors import InputError
from actors.types.transcript import Tools

_CONNECTING = 60.0  # Seconds, if the deadline is shorter.
_LEAVING = 5.0  # Seconds
_LAST_WORDS = 300  # Characters of a command's stderr


class McpServer:
    tools: Tools

    def __init__(self, config: EnvironmentConfig) -> None:
        self._config = config
        self._shared, self._spare = _Connection(config), _Connection(config)
        self._alone = asyncio.Lock()

    async def __aenter__(self) -> Self:
        key = "mcp_url" if self._config.mcp_url else "mcp_command"
        try:
            await self._shared.client()
            if not self._shared.tools:
                raise Failure("the MCP server has no tools")
        except Failure as failure:
            await self._shared.close()
            raise InputError(f"environment.{key}: {failure}") from None
        self.tools = self._shared.tools
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(self._shared.close(), self._spare.close())

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        try:
            return await self._shared.call(name, arguments)
        except Overran:
            raise
        except Failure:
            pass
        # Any call under way may have broken the server, so each gets a try without company.
        try:
            async with asyncio.timeout(self._shared.patience):
                await self._alone.acquire()
        except TimeoutError:
            raise Failure("the MCP server was lost, with too many calls to try again") from None
        try:
            return await self._spare.call(name, arguments)
        finally:
            self._alone.release()


class _Connection:
    """It is made when it is first needed, and again after it broke."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self.patience = max(config.deadline, _CONNECTING)
        self.tools: Tools = ()
        self._config = config
        self._stderr = StderrTail()
        self._opening: asyncio.Future[Client] | None = None
        self._holders: dict[asyncio.Future[Client], asyncio.Task[None]] = {}

    async def client(self) -> Client:
        if self._opening is None:
            self._opening = opening = asyncio.Future[Client]()
            self._holders[opening] = asyncio.create_task(self._hold(opening))
        return await asyncio.shield(self._opening)

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        client = await self.client()
        try:
            return _read(await self._call(client, name, arguments))
        except Overran:
            raise
        except Exception as error:
            if isinstance(error, MCPError) and error.code != CONNECTION_CLOSED:
                return Result.error(error.message)
            if (opening := self._opening) and opening.done() and opening.result() is client:
                self._opening = None
                self._holders[opening].cancel()
            raise Failure(f"the MCP server was lost: {self._describe(error)}") from None

    async def close(self) -> None:
        if holders := list(self._holders.values()):
            for holder in holders:
                holder.cancel()
            await asyncio.wait(holders, timeout=_LEAVING)

    async def _call(self, client: Client, name: str, arguments: dict[str, Any]) -> CallToolResult:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.deadline):
                return await client.call_tool(name, arguments)
        async with asyncio.timeout(self._config.deadline):  # Is it the tool, or all the server?
            await client.list_tools(cache_mode="bypass")
        raise Overran(name)

    async def _hold(self, opening: asyncio.Future[Client]) -> None:
        """The client has to be entered and left by one task."""
        story = "it was closed"
        try:
            async with asyncio.timeout(self.patience) as limit, self._new_client() as client:
                self.tools = await _list_tools(client)
                limit.reschedule(None)
                opening.set_result(client)
                await asyncio.Future()
        except Exception as error:
            story = self._describe(error)
        finally:
            del self._holders[opening]
            if self._opening is opening:
                self._opening = None
            if not opening.done():
                opening.set_exception(Failure(f"cannot connect to the MCP server: {story}"))

    @asynccontextmanager
    async def _new_client(self) -> AsyncIterator[Client]:
        config = self._config
        if config.mcp_url:
            token = config.mcp_token_env and os.environ[config.mcp_token_env].strip()
            async with Client(config.mcp_url, auth=BearerAuth(token) if token else None) as client:
                yield client
            return
        program, *arguments = config.mcp_command or []
        server = StdioServerParameters(
            command=sys.executable if program == "python" else program,
            args=arguments,
            env={name: os.environ[name] for name in config.mcp_env},
        )
        with self._stderr.capturing() as errlog:
            async with Client(stdio_client(server, errlog=errlog)) as client:
                yield client

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = "it gave no answer" if isinstance(error, TimeoutError) else str(error)
        story = f"{type(error).__name__}: {repr(self._without_secrets(text))[1:-1]:.300}"
        if not (command := self._config.mcp_command):
            return story
        said = " ".join(self._without_secrets(self._stderr.text()).split())[-_LAST_WORDS:]
        ending = f"whose stderr ends with {said!r}" if said else "which wrote nothing to stderr"
        shown = shlex.join(map(self._without_secrets, command))
        return f"{story.rstrip('.')}. The command is `{shown}`, {ending}"

    def _without_secrets(self, text: str) -> str:
        secrets = [os.environ.get(name, "").strip() for name in self._config.secret_variables()]
        for secret in filter(None, [self._config.mcp_url, *secrets]):  # A URL may hold a key.
            text = text.replace(secret, "...")
        return text


async def _list_tools(client: Client) -> Tools:
    pages = [await client.list_tools()]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    functions = (
        {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        for page in pages
        for tool in page.tools
    )
    return [{"type": "function", "function": function} for function in functions]


def _read(result: CallToolResult) -> Result:
    parts = [p.text if isinstance(p, TextContent) else f"[{p.type}]" for p in result.content]
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    return Result("\n".join(parts), result.is_error)
