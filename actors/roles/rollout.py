"""The rollout role: requests in, trajectories out, each tagged with the weights that made it."""

import time
from collections.abc import Sequence

import numpy as np

from actors.bridge import PolicyCodec, Vocabulary
from actors.config import PolicyConfig, RolloutConfig
from actors.errors import RunError
from actors.hub.source import ModelSource
from actors.models.classes import empty_model, language_class
from actors.models.flops import FlopMeter
from actors.models.placement import resolve_dtype
from actors.rollout.engine import Generation, InferenceEngine, engine_name
from actors.types.trajectory import Request, Sampling, Trajectory
from actors.weight_sync.channel_info import ChannelInfo

# The device waits while a call returns and the next one comes. So a call works for this many
# seconds before it hands over what has ended, and for at most this many before it takes new work.
SHORTEST_CALL, LONGEST_CALL = 0.1, 1.0


class Rollout:
    def __init__(
        self,
        config: RolloutConfig,
        policy: PolicyConfig,
        max_prompt_tokens: int,
        interruptible: bool = False,
    ) -> None:
        """An `interruptible` engine expects new weights in the middle of its responses."""
        vocabulary = Vocabulary.load("policy", policy)
        self.codec = PolicyCodec(vocabulary, policy, config)
        self.version: int | None = None
        """None while the engine does not hold a whole set of weights."""
        self._interrupted: list[Generation] = []
        self._max_prompt_tokens = max_prompt_tokens
        self._max_new_tokens = config.max_new_tokens
        self._sampling = Sampling(config.temperature, config.top_p, config.top_k)
        longest = max_prompt_tokens + config.max_new_tokens
        # Calls return even from an engine that is stuck, so the driver's timeout cannot see that.
        # Its oldest response gains a token at almost every step, however slow the steps are.
        self._most_steps, self._timeout = 4 * longest, config.timeout
        self._idle_steps, self._idle_since = 0, time.monotonic()
        self.meter = _meter(config, policy)
        self._engine_name = engine_name(config)
        size = vocabulary.size
        self.engine: InferenceEngine
        if self._engine_name == "vllm":
            from actors.rollout.vllm_engine import VllmEngine

            self.engine = VllmEngine(config, policy, self.codec, size, longest, interruptible)
        else:
            from actors.rollout.transformers_engine import TransformersEngine

            self.engine = TransformersEngine(config, policy, self.codec, size, interruptible)

    def notes(self) -> list[str]:
        notes = [f"generates with {self._engine_name}"]
        if self.engine.merges:
            notes.append(
                f"merges the adapters into its weights, because {self.engine.merges}. So each sync "
                "sends the whole model, and below fp32 small updates are rounded away"
            )
        return notes

    def connect(self, channels: Sequence[tuple[ChannelInfo, int]]) -> None:
        self.engine.connect(channels)

    def receive(self, version: int, resume: bool = False) -> bool:
        """Returns whether the next sync has to bring a frozen base again.

        With `resume`, the responses under way go on afterwards. The engine reads them anew, so
        each action's log-prob is that of one version, and owes nothing to an older cache.
        """
        running = self.engine.abort()
        if self.version is not None:
            for generation in running:
                generation.sampled_with(self.version)
        self._interrupted = self._interrupted + running if resume else []
        merges = self.engine.merges is not None
        needs_base, self.version = merges or self.version is None, None
        self.engine.receive(version, needs_base)
        self.version = version
        return merges

    def generate(self, requests: Sequence[Request], version: int) -> list[Trajectory]:
        """Add the requests to those under way, and work a while. Returns whichever have ended."""
        if self.version != version:
            held = "no whole set" if self.version is None else f"version {self.version}"
            raise RunError(f"rollout: asked for weights version {version}, but it holds {held}.")
        for generation in self._interrupted:
            self.engine.add(generation)
        self._interrupted = []
        row, most = None, self._max_new_tokens
        for request in requests:
            if request.row is not row:  # The requests of a group come side by side.
                row = request.row
                prompt = self.codec.encode_prompt(row.prompt, self._max_prompt_tokens, row.tools)
                self.meter.add(self.meter.forward([range(len(prompt.ids) - 1)]))
            limit, sampling = min(request.limit or most, most), request.sampling or self._sampling
            self.engine.add(Generation(request, prompt, limit, sampling, self.codec.stop_watcher()))
        began, ended = time.monotonic(), list[Generation]()
        while self.engine.busy:
            ended += self.engine.step()
            self._idle_steps += 1
            if time.monotonic() - began > (SHORTEST_CALL if ended else LONGEST_CALL):
                break
        if requests or ended:
            self._idle_steps, self._idle_since = 0, time.monotonic()
        elif self._idle_steps > self._most_steps and began - self._idle_since > self._timeout:
            raise TimeoutError(f"the engine ended no response in {self._timeout:g} s")
        return [self._trajectory(generation, version) for generation in ended]

    def _trajectory(self, generation: Generation, version: int) -> Trajectory:
        began, request, prompt = time.perf_counter(), generation.request, generation.prompt
        transcript = self.codec.transcript(request.row, prompt.ids, generation.action_ids)
        counts = {
            "cut": prompt.counts.get("cut", 0),
            "noncanonical": not self.codec.round_trips(transcript),
            "seconds": time.perf_counter() - began,
        }
        logprobs = np.array(generation.logprobs, np.float32)
        read = range(len(prompt.ids) - 1, len(prompt.ids) - 1 + len(logprobs))
        self.meter.add(self.meter.forward([read], logits=len(read)), tokens=len(read))
        generation.sampled_with(version)
        versions = np.array(generation.versions, np.int32)
        return Trajectory(request.key, transcript, logprobs, versions, {"policy": counts})

    def sleep(self) -> None:
        self.engine.abort()  # Only a step that failed leaves any.
        self.engine.sleep()

    def wake(self) -> None:
        self.engine.wake()


def _meter(config: RolloutConfig, policy: PolicyConfig) -> FlopMeter:
    source = ModelSource.resolve("policy", policy)
    shapes = empty_model(language_class(source), source)
    return FlopMeter(shapes, resolve_dtype(policy.dtype), config.tensor_parallel)
