"""What the rollout role needs from an inference engine."""

import importlib.util
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from actors.bridge import Floats, Ints
from actors.config import RolloutConfig
from actors.models.placement import default_device
from actors.weight_sync.channel_info import ChannelInfo


class Job(NamedTuple):
    prompt_ids: Ints
    seed: int


class Completion(NamedTuple):
    job: int
    """Its index among the jobs."""
    action_ids: Ints
    logprobs: Floats


class InferenceEngine(Protocol):
    def generate(self, jobs: Sequence[Job], max_new_tokens: int) -> Iterator[list[Completion]]:
        """Yield completions as they finish."""

    def connect(self, channels: Sequence[tuple[ChannelInfo, int]]) -> None:
        """Join a channel, as that member, from each of the engine's devices."""

    def receive(self, version: int) -> None:
        """Replace the weights, or raise SyncFailed."""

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
