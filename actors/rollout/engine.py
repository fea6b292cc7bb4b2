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


class InferenceEngine(Protocol):
    merges: str | None
    """Why it merges LoRA adapters into its weights, if it does. Each sync must bring the base."""

    @property
    def busy(self) -> bool:
        """It holds generations that have not ended."""

    def add(self, generation: Generation) -> None: ...

    def step(self) -> list[Generation]:
        """Do the smallest piece of work. Returns the generations that it ended."""

    def abort(self) -> None:
        """Forget every generation."""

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
