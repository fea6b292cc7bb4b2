"""The settings of the environment. Light to import."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Literal

from actors.config import WorkersConfig
from actors.rewards.rewarder import Fallback, variable_name
from actors.rewards.rules import source
from actors.settings import REQUIRED, bounded, local_file

_KEYS = {
    "gym": ("factory", "args", "signature", "label_key"),
    "tools": ("functions", "mcp_command", "mcp_url", "mcp_env", "mcp_token_env"),
    "agent": ("function", "args", "reward_at_limit"),
}
_NEEDS_ONE_OF = {
    "gym": ("factory",),
    "tools": ("functions", "mcp_command", "mcp_url"),
    "agent": ("function",),
}


@dataclass(kw_only=True)
class EnvironmentConfig(WorkersConfig):
    """What answers the policy's turns in a multi-turn episode."""

    kind: Literal["gym", "tools", "agent"] = REQUIRED
    """A class with `reset` and `step`, tools to call, or a program that calls the policy."""
    factory: str | None = local_file(None)
    """`gym`: the class, or what makes an instance, as `file.py:name` or `module:name`."""
    signature: Literal["auto", "parley", "gem", "trl", "openrlhf"] = "auto"
    """`gym`: the tool that the class was written for. `auto` tells by its bases and methods."""
    label_key: str = "label"
    """`gym`: the column that a class written for OpenRLHF gets as its `label`."""
    function: str | None = local_file(None)
    """`agent`: the function that plays one episode, as `file.py:name` or `module:name`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for `factory` or `function`."""
    functions: list[str] | None = local_file(None)  # noqa: RUF009
    """`tools`: functions with type hints and docstrings, as `file.py:name` or `module:name`."""
    mcp_command: list[str] | None = local_file(None)  # noqa: RUF009
    """`tools`: the command that starts an MCP server on stdio, such as `[python, server.py]`."""
    mcp_env: list[str] = field(default_factory=list)
    """`tools`: names of the environment variables that `mcp_command` is given."""
    mcp_url: str | None = None
    """`tools`: the address of an MCP server that speaks streamable HTTP."""
    mcp_token_env: str | None = None
    """`tools`: name of the environment variable that holds the bearer token for `mcp_url`."""
    max_turns: int = bounded(8, at_least=1)
    """Turns of the policy in an episode. It then ends, and trains with its rewards so far."""
    max_tokens: int | None = bounded(None, at_least=2)
    """Tokens of an episode, with its prompt and observations. It then ends, and trains with its
    rewards so far. Null: the policy's context, up to 32,768."""
    reward_at_limit: float = bounded(0.0, at_least=-1e9, at_most=1e9)
    """`agent`: the reward of one that raises when it is refused a turn at those two limits."""
    max_observation_chars: int = bounded(16384, at_least=64)
    """Characters of one observation or tool result. A longer one loses its middle."""
    deadline: float = bounded(60.0, above=0)
    """Seconds that one reset, step or tool call may take, or an agent between two turns."""
    retries: int = bounded(2, at_least=0)
    """How often an episode whose environment failed is played again, in a fresh one."""
    on_error: Fallback = "fail"
    """When the retries have failed too: `fail`, `drop` the episode, or use this as its reward."""
    concurrency: int = bounded(256, at_least=1, at_most=4096)
    """Episodes that each worker plays at once. Each may take a process."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        usual = EnvironmentConfig()
        for key in dict.fromkeys(key for keys in _KEYS.values() for key in keys):
            if key not in _KEYS[self.kind] and getattr(self, key) != getattr(usual, key):
                own = ", ".join(_KEYS[self.kind])
                yield f"{key}: the kind {self.kind} has no such setting. Its own are {own}"
        first, *others = needed = _NEEDS_ONE_OF[self.kind]
        if not any(getattr(self, key) for key in needed):
            yield f"{first}: the kind {self.kind} needs {' or '.join(['this setting', *others])}"
        if self.mcp_command and self.mcp_url:
            yield "mcp_url: there is an mcp_command too. Give one MCP server"
        if self.mcp_url and not self.mcp_url.startswith(("http://", "https://")):
            yield "mcp_url: needs an address that starts with http:// or https://"
        if self.mcp_env and not self.mcp_command:
            yield "mcp_env: only an mcp_command gets these. For mcp_url, set mcp_token_env"
        if self.mcp_token_env and not self.mcp_url:
            yield "mcp_token_env: only an mcp_url gets this. For mcp_command, set mcp_env"
        if isinstance(self.on_error, float) and not math.isfinite(self.on_error):
            yield f"on_error: needs fail, drop or a finite number, not {self.on_error}"
        for key, variable in self._secrets():
            if not variable.isidentifier():
                yield f"{key}: needs the name of an environment variable, not the secret itself"

    def missing(self) -> Iterator[str]:
        """The code, packages and secrets that this machine lacks. None of the code is run."""
        for key, reference in self.references():
            if ":" not in reference.strip(":"):
                yield f"environment.{key}: needs file.py:name or module:name, not {reference!r}"
            elif problem := source.problem(reference):
                yield f"environment.{key}: {problem}"
        if (self.mcp_command or self.mcp_url) and not find_spec("mcp"):
            yield "environment: an MCP server needs `pip install 'parley-rlhf[mcp]'`"
        for key, variable in self._secrets():
            if not os.environ.get(variable, "").strip():
                yield (
                    f"environment.{key}: {variable_name(variable)} is not set. "
                    "Export it, and give only its name here"
                )

    def references(self) -> list[tuple[str, str]]:
        """Each piece of the user's code, with the setting that names it."""
        named = [("factory", self.factory), ("function", self.function)]
        named += [("functions", each) for each in self.functions or []]
        return [(key, reference) for key, reference in named if reference]

    def secret_variables(self) -> list[str]:
        """The environment variables that the settings ending in `_env` name."""
        return [variable for _, variable in self._secrets()]

    def _secrets(self) -> list[tuple[str, str]]:
        token = [("mcp_token_env", self.mcp_token_env)] if self.mcp_token_env else []
        return [*token, *(("mcp_env", variable) for variable in self.mcp_env)]
