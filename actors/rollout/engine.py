"""What the rollout role needs from an inference engine."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from actors.config import RolloutConfig
from actors.models.placement import default_device
from actors.types.trajectory import Request, Sampling
from actors.types.transcript import Tokens
from actors.weight_sync.channel_info import ChannelInfo


@dataclass
class Generation:
    """One response, while an engine writes it."""

    request: Request
    prompt: Tokens
    max_new_tokens: int
    sampling: Sampling
    stops: Callable[[Sequence[int]], bool]
    """Takes the newest actions, and says whether they end a stop string."""
    action_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    @property
    def context(self) -> list[int]:
        """What an engine reads before it goes on."""
        return [*self.prompt.ids.tolist(), *self.action_ids]

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.action_ids)

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.action_ids)

    def sampled_with(self, version: int) -> None:
        """Ascribe the newest actions to these weights."""
        self.versions += [version] * (len(self.action_ids) - len(self.versions))


class InferenceEngine(Protocol):
    merges: str | None
    """Why it merges LoRA adapters into its weights, if it does. Each sync must bring the base."""

    @property
    def busy(self) -> bool:
        """It holds generations that have not ended."""

    def add(self, generation: Generation) -> None:
        """It may have actions already."""

    def step(self) -> list[Generation]:
        """Do the smallest piece of work. Returns the generations that it ended."""

    def abort(self) -> list[Generation]:
        """Give up every generation. If the engine is `interruptible`, each has all its actions."""

    def set_temperature(self, temperature: float) -> None:
        """That of the log-probs."""

    def connect(self, channels: Sequence[tuple[ChannelInfo, int]]) -> None:
        """Join a channel, as that member, from each of the engine's devices."""

    def receive(self, version: int, needs_base: bool) -> None:
        """Replace the weights, or under LoRA at least the adapters. Else raise SyncFailed."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...


def engine_name(config: RolloutConfig) -> str:
    if config.engine != "auto":
        return config.engine
    return "vllm" if vllm_device() == default_device().type else "transformers"


def vllm_device() -> str | None:
    """The kind of device that the installed vLLM can use here. Each build has only one."""
    if importlib.util.find_spec("vllm") is None:
        return None
    from vllm.platforms import current_platform

    return str(current_platform.device_type)
