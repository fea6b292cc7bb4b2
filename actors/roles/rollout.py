"""The rollout role: prompts in, samples out, each tagged with the weights that made it."""

import time
from collections.abc import Iterator, Sequence

from actors.bridge import PolicyCodec, Tokens, Vocabulary
from actors.config import PolicyConfig, RolloutConfig
from actors.errors import RunError
from actors.rollout.engine import Completion, InferenceEngine, Job, engine_name
from actors.types.batches import Request, Sample
from actors.weight_sync.channel_info import ChannelInfo

# Finished requests are handed on in about this many lots, so that scoring starts early but
# still gets batches worth running.
_LOTS = 4


class Rollout:
    def __init__(self, config: RolloutConfig, policy: PolicyConfig, max_prompt_tokens: int) -> None:
        vocabulary = Vocabulary.load("policy", policy)
        self.codec = PolicyCodec(vocabulary, policy, config)
        self.version: int | None = None
        """None while the engine does not hold a whole set of weights."""
        self._max_prompt_tokens = max_prompt_tokens
        self._max_new_tokens = config.max_new_tokens
        self._engine_name = engine_name(config)
        self.engine: InferenceEngine
        if self._engine_name == "vllm":
            from actors.rollout.vllm_engine import VllmEngine

            longest = max_prompt_tokens + config.max_new_tokens
            self.engine = VllmEngine(config, policy, self.codec, vocabulary.size, longest)
        else:
            from actors.rollout.transformers_engine import TransformersEngine

            self.engine = TransformersEngine(config, policy, self.codec, vocabulary.size)

    def notes(self) -> list[str]:
        return [f"generates with {self._engine_name}"]

    def connect(self, channels: Sequence[tuple[ChannelInfo, int]]) -> None:
        self.engine.connect(channels)

    def receive(self, version: int) -> None:
        self.version = None
        self.engine.receive(version)
        self.version = version

    def generate(
        self, requests: Sequence[Request], version: int, limit: int | None = None
    ) -> Iterator[dict[int, list[Sample]]]:
        """Yield the samples of finished requests, by the request's index. `limit` shortens them."""
        if self.version != version:
            held = "no whole set" if self.version is None else f"version {self.version}"
            raise RunError(f"rollout: asked for weights version {version}, but it holds {held}.")
        budget = self._max_prompt_tokens
        prompts = [self.codec.encode_prompt(r.row.prompt, budget, r.row.tools) for r in requests]
        owners = [index for index, request in enumerate(requests) for _ in request.seeds]
        jobs = [Job(prompts[i].ids, seed) for i, r in enumerate(requests) for seed in r.seeds]
        done: dict[int, list[Completion]] = {}
        lot: dict[int, list[Sample]] = {}
        most = self._max_new_tokens
        for completions in self.engine.generate(jobs, min(limit or most, most)):
            for completion in completions:
                index = owners[completion.job]
                done.setdefault(index, []).append(completion)
                if len(done[index]) == len(requests[index].seeds):
                    lot[index] = [
                        self._sample(requests[index], prompts[index], each, version)
                        for each in sorted(done.pop(index), key=lambda each: each.job)
                    ]
            if len(lot) * _LOTS >= len(requests):
                yield lot
                lot = {}
        if lot:
            yield lot

    def _sample(
        self, request: Request, prompt: Tokens, completion: Completion, version: int
    ) -> Sample:
        began = time.perf_counter()
        transcript = self.codec.transcript(request.row, prompt.ids, completion.action_ids)
        counts = {
            "cut": prompt.counts.get("cut", 0),
            "noncanonical": not self.codec.round_trips(transcript),
            "seconds": time.perf_counter() - began,
        }
        return Sample(transcript, completion.logprobs, version, counts)

    def sleep(self) -> None:
        self.engine.sleep()

    def wake(self) -> None:
        self.engine.wake()
