"""Sampling with transformers, where vLLM is not installed."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, compress

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from actors.bridge import PolicyCodec
from actors.config import FrozenConfig, PolicyConfig, RolloutConfig
from actors.models import lora
from actors.models.loading import load_language_model
from actors.models.logprobs import product_in_fp32
from actors.models.offloading import Offloadable
from actors.models.placement import default_device
from actors.progress import report_progress
from actors.rollout.engine import Generation
from actors.types.trajectory import Sampling
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed
from actors.weight_sync.receiver import WeightReceiver

# A batch that is broken off has to be read again. So it runs for at least this many seconds, and
# for this many times as long as it took to read.
SHORTEST_RUN, RUN_FOR_EACH_READ = 1.0, 8


class TransformersEngine(Offloadable):
    merges: str | None = None

    def __init__(
        self,
        config: RolloutConfig,
        policy: PolicyConfig,
        codec: PolicyCodec,
        vocab_size: int,
        interruptible: bool,
    ) -> None:
        self._shortest_run = SHORTEST_RUN if interruptible else math.inf
        self._config = config
        self._codec = codec
        self._vocab_size = vocab_size
        self._receiver = WeightReceiver()
        self._waiting: list[Generation] = []
        frozen = FrozenConfig(
            model=policy.model,
            revision=policy.revision,
            rope_scaling=policy.rope_scaling,
            dtype=policy.dtype,
            trust_remote_code=policy.trust_remote_code,
            packing=False,
            share_prompts=False,
        )
        self.model = load_language_model("rollout", frozen, vocab_size=vocab_size)
        if policy.lora:
            lora.attach("policy", self.model.pretrained, policy.lora, whole=[])
        head = self.model.pretrained.get_output_embeddings()
        head.forward = partial(_logits_in_fp32, head)
        # A model's own defaults, such as a repetition penalty, would change the distribution.
        self.model.pretrained.generation_config = GenerationConfig()

    def set_temperature(self, temperature: float) -> None:
        self._config = replace(self._config, temperature=temperature)

    def connect(self, channels: Sequence[tuple[ChannelInfo, int]]) -> None:
        self._receiver.connect(*channels[0])

    @torch.no_grad()
    def receive(self, version: int, needs_base: bool) -> None:
        weights = self._receiver.receive(version, needs_base)
        waiting = lora.factors(lora.adapters(self.model))
        waiting |= lora.plain_tensors(self.model) if weights.base else {}
        arrived = lora.factors(weights.adapters.values())
        for name, tensor in chain(arrived.items(), weights.base or ()):
            waiting.pop(name).copy_(tensor)
        if waiting:
            raise SyncFailed(f"{len(waiting)} tensors never came, such as {min(waiting)}")

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, generation: Generation) -> None:
        self._waiting.append(generation)

    def abort(self) -> list[Generation]:
        waiting, self._waiting = self._waiting, []
        return waiting

    def step(self) -> list[Generation]:
        """One batch, since transformers' `generate` takes no row in or out on the way."""
        batch = self._next_batch()
        contexts = [torch.tensor(generation.context) for generation in batch]
        ids, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(default_device())
            for rows in (contexts, list(map(torch.ones_like, contexts)))
        )
        stop_ids = self._codec.stop_ids
        sampler = _Sampler(self._config, stop_ids, self._vocab_size, batch, self._shortest_run)
        self.model.pretrained.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=max(generation.remaining for generation in batch),
            logits_processor=[sampler.choose],
            stopping_criteria=[sampler.finished],
            use_cache=True,
        )
        self._waiting += (row for row, done in zip(batch, sampler.done, strict=True) if not done)
        return list(compress(batch, sampler.done))

    def _next_batch(self) -> list[Generation]:
        """Those that are needed first, and among them rows of like length."""
        waiting = sorted(self._waiting, key=lambda each: (each.request.key.step, -each.length))
        longest = max(each.remaining for each in waiting)
        fixed, count = self.model.fixed_rope_length or math.inf, 0
        for width in accumulate((each.length + longest for each in waiting), max):
            # Beyond `fixed`, the longest row would choose the RoPE of all.
            if count and ((count + 1) * width > self._config.token_budget or width > fixed):
                break
            count += 1
        self._waiting = waiting[count:]
        return waiting[:count]


def _logits_in_fp32(head: nn.Linear, hidden: Tensor) -> Tensor:
    logits = product_in_fp32(hidden.flatten(0, -2), head.weight)
    return (logits if head.bias is None else logits + head.bias).view(*hidden.shape[:-1], -1)


def _chances(logprobs: Tensor, sampling: Sampling, temperature: float) -> Tensor:
    """[rows, vocabulary] From log-probs at that temperature. They need not add up to 1."""
    top_k = sampling.top_k if sampling.temperature else 1
    if sampling.temperature not in (0, temperature):
        logprobs = (logprobs * (temperature / sampling.temperature)).log_softmax(-1)
    chances = logprobs.exp()
    if top_k or sampling.top_p < 1:
        ranked, order = chances.topk(min(top_k or chances.shape[1], chances.shape[1]))
        outside = ranked.cumsum(-1) - ranked >= sampling.top_p * ranked.sum(-1, keepdim=True)
        chances = torch.zeros_like(chances).scatter_(1, order, ranked.masked_fill(outside, 0))
    return chances


class _Sampler:
    """Draws each row's tokens from its own seed, so that its neighbours make no difference."""

    def __init__(
        self,
        config: RolloutConfig,
        stop_ids: list[int],
        vocab_size: int,
        rows: list[Generation],
        shortest_run: float,
    ) -> None:
        self._config = config
        self._stop_ids = stop_ids
        self._vocab_size = vocab_size
        self._rows = rows
        self._randoms = [np.random.default_rng(row.request.seed) for row in rows]
        for random, row in zip(self._randoms, rows, strict=True):
            random.random(len(row.action_ids))
        self._began, self._shortest_run = time.monotonic(), shortest_run
        self._reading: float | None = None
        self.done = [False] * len(rows)

    def choose(self, _ids: Tensor, logits: Tensor) -> Tensor:
        """[rows, vocabulary] Logits that leave greedy decoding one choice: the sampled token."""
        logprobs = (logits[:, : self._vocab_size] / self._config.temperature).log_softmax(-1)
        probabilities = torch.empty_like(logprobs)
        for sampling in {row.sampling for row in self._rows}:
            own = [index for index, row in enumerate(self._rows) if row.sampling == sampling]
            probabilities[own] = _chances(logprobs[own], sampling, self._config.temperature)
        edges = probabilities.cumsum(-1, dtype=torch.float64)
        draws = edges.new_tensor([[random.random()] for random in self._randoms])
        chosen = torch.searchsorted(edges, draws * edges[:, -1:], right=True)
        picks = zip(chosen[:, 0].tolist(), logprobs.gather(1, chosen)[:, 0].tolist(), strict=True)
        for index, (row, (action, logprob)) in enumerate(zip(self._rows, picks, strict=True)):
            if not self.done[index]:
                row.action_ids.append(action)
                row.logprobs.append(logprob)
                self.done[index] = (
                    not row.remaining or action in self._stop_ids or row.stops([action])
                )
        report_progress()
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def finished(self, ids: Tensor, _logits: Tensor, **_: object) -> Tensor:
        seconds = time.monotonic() - self._began
        self._reading = self._reading or seconds
        over = seconds > max(self._shortest_run, RUN_FOR_EACH_READ * self._reading)
        return torch.tensor(self.done, device=ids.device) | over
