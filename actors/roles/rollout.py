"""The rollout role: requests in, trajectories out, each tagged with the weights that made it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from actors.bridge import PolicyCodec, Vocabulary
from actors.bridge.tool_calls import ToolCalls
from actors.config import PolicyConfig, RolloutConfig
from actors.errors import RunError
from actors.hub.source import ModelSource
from actors.models.classes import empty_model, language_class
from actors.models.flops import FlopMeter
from actors.models.placement import resolve_dtype
from actors.rollout.engine import Generation, InferenceEngine, engine_name
from actors.types.trajectory import Request, Sampling, Trajectory
from actors.types.transcript import Tokens
from actors.weight_sync.channel_info import ChannelInfo

# The device waits while a call returns and the next one comes. So a call works for this many
# seconds before it hands over what has ended, and for at most this many before it takes new work.
SHORTEST_CALL, LONGEST_CALL = 0.1, 1.0
_CUT_CALL = "Your reply reached its length limit, so no tool was run."


class Rollout:
    def __init__(
        self,
        config: RolloutConfig,
        policy: PolicyConfig,
        max_prompt_tokens: int,
        interruptible: bool = False,
        longest: int | None = None,
    ) -> None:
        """An `interruptible` engine expects new weights in the middle of its responses.

        An episode's sequences may be `longest` tokens long.
        """
        self._policy = policy
        vocabulary = Vocabulary.load("policy", policy)
        self.codec = PolicyCodec(vocabulary, policy, config)
        self.version: int | None = None
        """None while the engine does not hold a whole set of weights."""
        self._interrupted: list[Generation] = []
        self._max_prompt_tokens = max_prompt_tokens
        self._max_new_tokens = config.max_new_tokens
        self._sampling = Sampling(config.temperature, config.top_p, config.top_k)
        self._longest = longest = longest or max_prompt_tokens + config.max_new_tokens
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

    def set_sampling(self, sampling: Sampling) -> None:
        """No response under way may be wanted any more."""
        self._sampling = sampling
        self.engine.set_temperature(sampling.temperature)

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
        ended = list[Generation]()
        for generation in self._generations(requests):
            (self.engine.add if generation.remaining > 0 else ended.append)(generation)
        began = time.monotonic()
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

    def _generations(self, requests: Sequence[Request]) -> Iterator[Generation]:
        row = None
        for request in requests:
            known = len(request.context.ids) if request.context else 0
            if request.context or request.row is not row:  # A group's requests come side by side.
                row, prompt = request.row, self._prompt(request)
                self.meter.add(self.meter.forward([range(known, len(prompt.ids) - 1)]))
            end = (
                self._longest if request.room is None else min(self._longest, known + request.room)
            )
            limit = min(request.limit or end, self._max_new_tokens, end - len(prompt.ids))
            sampling = request.sampling or self._sampling
            yield Generation(request, prompt, limit, sampling, self.codec.stop_watcher())

    def _prompt(self, request: Request) -> Tokens:
        """Only a row that is too long by itself is cut, and never what an environment writes."""
        row, context, budget = request.row, request.context, self._max_prompt_tokens
        if context is None:
            return self.codec.encode_prompt(row.prompt, budget, row.tools)
        whole = self.codec.encode_context(context)
        if context.previous or len(whole.ids) <= budget:
            return whole
        overlong = self.codec.prompt_length(row.prompt, row.tools) > budget
        return self.codec.encode_context(context, budget) if overlong else whole

    def _trajectory(self, generation: Generation, version: int) -> Trajectory:
        began, request, prompt = time.perf_counter(), generation.request, generation.prompt
        actions, context, malformed = generation.action_ids, request.context, None
        transcript = self.codec.transcript(request.row, prompt.ids, actions, context)
        if not actions:
            return Trajectory.empty(request.key, transcript)
        if context and context.cue.tools:
            message, malformed = self._tool_calls.parse(prompt.ids, actions, context.cue.tools)
            if transcript.finish == "length" and "tool_calls" in message:
                malformed = _CUT_CALL  # It may parse, and still lack arguments.
            else:
                transcript = replace(transcript, turn=message)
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
        return Trajectory(
            request.key, transcript, logprobs, versions, {"policy": counts}, malformed
        )

    @cached_property
    def _tool_calls(self) -> ToolCalls:
        return ToolCalls(self.codec.vocabulary, self._policy)

    def sleep(self) -> None:
        self.engine.abort()  # Only a step that failed leaves any.
        self.engine.sleep()

    def wake(self) -> None:
        self.engine.wake()


def _meter(config: RolloutConfig, policy: PolicyConfig) -> FlopMeter:
    source = ModelSource.resolve("policy", policy)
    shapes = empty_model(language_class(source), source)
    return FlopMeter(shapes, resolve_dtype(policy.dtype), config.tensor_parallel)
