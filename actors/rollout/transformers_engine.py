"""Sampling with transformers, where vLLM is not installed."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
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


class TransformersEngine(Offloadable):
    merges: str | None = None

    def __init__(
        self, config: RolloutConfig, policy: PolicyConfig, codec: PolicyCodec, vocab_size: int
    ) -> None:
        self._config = config
        self._codec = codec
        self._vocab_size = vocab_size
        self._receiver = WeightReceiver()
        self._waiting: list[Generation] = []
        frozen = FrozenConfig(
            model=policy.model,
            revision=policy.revision,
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

    def abort(self) -> None:
        self._waiting = []

    def step(self) -> list[Generation]:
        """One whole batch, since transformers' `generate` takes no row in or out on the way."""
        waiting = sorted(self._waiting, key=lambda each: -len(each.prompt.ids))
        width, longest = len(waiting[0].prompt.ids), max(each.max_new_tokens for each in waiting)
        count = max(self._config.token_budget // (width + longest), 1)
        if (fixed := self.model.fixed_rope_length) and width + longest > fixed:
            count = 1  # The longest row would choose the RoPE of all.
        batch, self._waiting = waiting[:count], waiting[count:]
        ids = torch.zeros(len(batch), width, dtype=torch.long)
        mask = torch.zeros_like(ids)
        for row, generation in enumerate(batch):
            prompt = generation.prompt.ids
            ids[row, width - len(prompt) :] = torch.tensor(prompt)
            mask[row, width - len(prompt) :] = 1
        sampler = _Sampler(self._config, self._codec.stop_ids, self._vocab_size, batch)
        self.model.pretrained.generate(
            input_ids=ids.to(default_device()),
            attention_mask=mask.to(default_device()),
            max_new_tokens=longest,
            logits_processor=[sampler.choose],
            stopping_criteria=[sampler.finished],
            use_cache=True,
        )
        return batch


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
        self, config: RolloutConfig, stop_ids: list[int], vocab_size: int, rows: list[Generation]
    ) -> None:
        self._config = config
        self._stop_ids = stop_ids
        self._vocab_size = vocab_size
        self._rows = rows
        self._randoms = [np.random.default_rng(row.request.seed) for row in rows]
        self._done = [False] * len(rows)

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
            if not self._done[index]:
                row.action_ids.append(action)
                row.logprobs.append(logprob)
                full = len(row.action_ids) == row.max_new_tokens
                self._done[index] = full or action in self._stop_ids or row.stops([action])
        report_progress()
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def finished(self, ids: Tensor, _logits: Tensor, **_: object) -> Tensor:
        return torch.tensor(self._done, device=ids.device)
