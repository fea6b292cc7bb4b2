"""A user's agent: a function that plays a whole episode against a chat endpoint."""

import importlib
import sys
from contextlib import suppress

from actors.environments.config import EnvironmentConfig
from actors.environments.users.code import Code, as_reward, call_with, seed_globals
from actors.environments.users.prompts import as_messages
from actors.rewards.rules import source
from actors.types.transcript import Row


class Program(Code):
    def __init__(self, config: EnvironmentConfig) -> None:
        super().__init__(config)
        self._function = source.load(str(config.function))
        if "openai" in sys.modules:
            # The client imports this at its first request. Here, all processes share the cost.
            with suppress(ImportError):
                importlib.import_module("openai.resources.chat")

    def run(self, row: Row, seed: int, base_url: str, api_key: str) -> float:
        seed_globals(seed)
        ours = {"prompt": row.given_prompt, "base_url": base_url, "api_key": api_key}
        offered = {**row.columns, **self.config.args, **ours}
        if_named = {"seed": seed, "messages": as_messages(row.prompt)}
        return as_reward(self.settle(call_with(self._function, offered, if_named)), "the agent")
