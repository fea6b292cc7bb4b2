"""What the rollout role needs from an inference engine."""

import importlib.util
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from actors.bridge import Floats, Ints
from actors.config import RolloutConfig
from actors.weights.plug import Plug


class Job(NamedTuple):
    prompt_ids: Ints
    seed: int


class Completion(NamedTuple):
    job: int
    """Its index among the jobs."""
    action_ids: Ints
    logprobs: Floats


class Engine(Protocol):
    def generate(self, jobs: Sequence[Job]) -> Iterator[list[Completion]]:
        """Yield completions as they finish."""

    def connect(self, plugs: Sequence[tuple[Plug, int]]) -> None:
        """Join a channel, as that member, from each of the engine's devices."""

    def receive(self, version: int) -> None:
        """Replace the weights, or raise SyncFailed."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...


def engine_name(config: RolloutConfig) -> str:
    if config.engine != "auto":
        return config.engine
    return "vllm" if importlib.util.find_spec("vllm") else "transformers"
