"""Sampling with transformers, where vLLM is not installed."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from actors.bridge import PolicyCodec
from actors.config import FrozenConfig, PolicyConfig, RolloutConfig
from actors.models.loading import load_language_model
from actors.models.lora import plain_tensors
from actors.models.offloading import Offloadable
from actors.models.placement import default_device
from actors.rollout.engine import Completion, Job
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed
from actors.weight_sync.receiver import WeightReceiver


class TransformersEngine(Offloadable):
    def __init__(
        self, config: RolloutConfig, policy: PolicyConfig, codec: PolicyCodec, vocab_size: int
    ) -> None:
        self._config = config
        self._codec = codec
        self._vocab_size = vocab_size
        self._receiver = WeightReceiver()
        frozen = FrozenConfig(
            model=policy.model,
            revision=policy.revision,
            dtype=policy.dtype,
            trust_remote_code=policy.trust_remote_code,
            packing=False,
            share_prompts=False,
        )
        self.model = load_language_model("rollout", frozen, vocab_size=vocab_size)
        # A model's own defaults, such as a repetition penalty, would change the distribution.
        self.model.pretrained.generation_config = GenerationConfig()

    def connect(self, channels: Sequence[tuple[ChannelInfo, int]]) -> None:
        self._receiver.connect(*channels[0])

    @torch.no_grad()
    def receive(self, version: int) -> None:
        waiting = plain_tensors(self.model)
        for name, tensor in self._receiver.tensors(version):
            waiting.pop(name).copy_(tensor)
        if waiting:
            raise SyncFailed(f"{len(waiting)} tensors never came, such as {min(waiting)}")

    def generate(self, jobs: Sequence[Job], max_new_tokens: int) -> Iterator[list[Completion]]:
        waiting = sorted(range(len(jobs)), key=lambda index: -len(jobs[index].prompt_ids))
        fixed = self.model.fixed_rope_length
        while waiting:
            width = len(jobs[waiting[0]].prompt_ids)
            count = max(self._config.micro_batch_tokens // (width + max_new_tokens), 1)
            if fixed and width + max_new_tokens > fixed:
                count = 1  # The longest row would choose the RoPE of all.
            batch, waiting = waiting[:count], waiting[count:]
            ids = torch.zeros(len(batch), width, dtype=torch.long)
            mask = torch.zeros_like(ids)
            for row, index in enumerate(batch):
                prompt = jobs[index].prompt_ids
                ids[row, width - len(prompt) :] = torch.tensor(prompt)
                mask[row, width - len(prompt) :] = 1
            seeds = [jobs[index].seed for index in batch]
            sampler = _Sampler(self._config, self._codec, self._vocab_size, seeds)
            self.model.pretrained.generate(
                input_ids=ids.to(default_device()),
                attention_mask=mask.to(default_device()),
                max_new_tokens=max_new_tokens,
                logits_processor=[sampler.choose],
                stopping_criteria=[sampler.finished],
                use_cache=True,
            )
            yield [
                Completion(index, np.array(actions, np.int32), np.array(logprobs, np.float32))
                for index, actions, logprobs in zip(
                    batch, sampler.actions, sampler.logprobs, strict=True
                )
            ]


class _Sampler:
    """Draws each row's tokens from its own seed, so that its neighbours make no difference."""

    def __init__(
        self, config: RolloutConfig, codec: PolicyCodec, vocab_size: int, seeds: Sequence[int]
    ) -> None:
        self._config = config
        self._codec = codec
        self._vocab_size = vocab_size
        self._randoms = [np.random.default_rng(seed) for seed in seeds]
        self._done = [False] * len(seeds)
        self.actions: list[list[int]] = [[] for _ in seeds]
        self.logprobs: list[list[float]] = [[] for _ in seeds]

    def choose(self, _ids: Tensor, logits: Tensor) -> Tensor:
        """[rows, vocabulary] Logits that leave greedy decoding one choice: the sampled token."""
        logprobs = (logits[:, : self._vocab_size] / self._config.temperature).log_softmax(-1)
        probabilities = logprobs.exp()
        if self._config.top_p < 1:
            ranked, order = probabilities.sort(descending=True)
            outside = ranked.cumsum(-1) - ranked >= self._config.top_p
            probabilities = probabilities.scatter(1, order, ranked.masked_fill(outside, 0))
        edges = probabilities.cumsum(-1, dtype=torch.float64)
        draws = edges.new_tensor([[random.random()] for random in self._randoms])
        chosen = torch.searchsorted(edges, draws * edges[:, -1:], right=True)
        picks = zip(chosen[:, 0].tolist(), logprobs.gather(1, chosen)[:, 0].tolist(), strict=True)
        for row, (action, logprob) in enumerate(picks):
            if not self._done[row]:
                self.actions[row].append(action)
                self.logprobs[row].append(logprob)
                self._done[row] = action in self._codec.stop_ids or self._codec.stops(
                    np.array(self.actions[row], np.int32)
                )
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def finished(self, ids: Tensor, _logits: Tensor, **_: object) -> Tensor:
        return torch.tensor(self._done, device=ids.device)
