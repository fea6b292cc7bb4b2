"""Tools as users write them. Run as a script, it is an MCP server."""

import asyncio
import os
import sys
import time
from pathlib import Path


def divide(a: int, b: int = 1) -> dict:
    """Divide two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return {"quotient": a // b}


async def meet(folder: str, name: str, count: int) -> str:
    """Wait for the others.

    Args:
        folder: Where.
        name: Who.
        count: How many.
    """
    (Path(folder) / name).touch()
    while len(list(Path(folder).iterdir())) < count:
        await asyncio.sleep(0.01)
    return name


def misbehave(how: str) -> str:
    """Go wrong.

    Args:
        how: In which way.
    """
    if how == "exit":
        os._exit(3)
    time.sleep(600)


def undocumented(x: int) -> int:
    return x


def variable(name: str) -> str:
    return os.environ.get(name, "unset")


def server():
    from mcp.server import MCPServer

    made = MCPServer("tools", log_level="CRITICAL")
    for tool in (divide, meet, misbehave, variable):
        made.add_tool(tool)
    return made


if __name__ == "__main__" and sys.argv[1:] == ["stdio"]:
    server().run()
