"""A rollout worker in a process of its own, as it is in a run, and a sender for it in this one."""

import contextlib
import gc
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch

from actors.batches import Request
from actors.bridge import Row, Vocabulary
from actors.config import PolicyConfig, RolloutConfig
from actors.models.loading import load_language_model
from actors.models.placement import default_device, resolve_dtype
from actors.rollout.role import Rollout
from actors.weights.sender import Sender

_rollout = None


def process():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    return ProcessPoolExecutor(1, get_context("spawn"))


def _start(config, policy):
    global _rollout
    if hasattr(getattr(_rollout, "engine", None), "_llm"):
        _rollout.engine._llm.llm_engine.engine_core.shutdown()
    _rollout = None
    gc.collect()
    _rollout = Rollout(config, policy, max_prompt_tokens=128 - config.max_new_tokens)


def _call(method, *args):
    result = getattr(_rollout, method)(*args)
    return list(result) if method == "generate" else result


class Pair:
    def __init__(self, executor, engine, model, policy=None, **settings):
        self.executor = executor
        self.version = -1
        self.policy = PolicyConfig(model=model, **{"dtype": "fp32"} | (policy or {}))
        small = {"gpu_memory_utilization": 0.2} if torch.cuda.is_available() else {}
        usual = {"max_new_tokens": 12, "bucket_mb": 0.02, "sync_timeout": 120, "engine_args": small}
        self.config = RolloutConfig(engine=engine, **usual | settings)
        starting = executor.submit(_start, self.config, self.policy)
        self.vocabulary = Vocabulary.load("policy", self.policy)
        self.model = load_language_model("policy", self.policy, vocab_size=self.vocabulary.size)
        self.model.to(default_device())
        dtype = resolve_dtype(self.policy.dtype)
        self.sender = Sender(self.model, lambda _: contextlib.nullcontext(), dtype, self.config)
        starting.result()
        self.connect()

    def call(self, method, *args):
        return self.executor.submit(_call, method, *args)

    def connect(self, window=None):
        """On a GPU the two processes share a device, which only the window allows."""
        window = torch.cuda.is_available() if window is None else window
        (plug,) = self.sender.open("127.0.0.1", int(not window), int(window))
        self.call("connect", [(plug, 1)]).result()

    def sync(self, everything=None):
        self.version += 1
        receiving = self.call("receive", self.version)
        try:
            return self.sender.send(self.version, everything or self.version == 0)
        finally:
            receiving.result()

    def sample(self, prompts, seeds=(0, 1, 2, 3)):
        requests = [Request(Row(prompt), tuple(seeds)) for prompt in prompts]
        lots = self.call("generate", requests, self.version).result()
        found = {index: samples for lot in lots for index, samples in lot.items()}
        return [sample for index in range(len(prompts)) for sample in found[index]]

    @torch.no_grad()
    def perturb(self, scale=0.1):
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=scale)

    @torch.no_grad()
    def distribution(self, sample):
        """[actions, tokens] Log-probs by plain transformers, on the sender's weights."""
        prompt, actions = sample.transcript.prompt_ids, sample.transcript.action_ids
        ids = torch.tensor(np.concatenate([prompt, actions]), device=default_device())
        logits = self.model.pretrained(input_ids=ids[None].long()).logits[0].float().cpu()
        kept = logits[len(prompt) - 1 : -1, : self.vocabulary.size]
        return (kept / self.config.temperature).log_softmax(-1).numpy()

    def gap(self, samples):
        def gaps(sample):
            actions = sample.transcript.action_ids
            return self.distribution(sample)[np.arange(len(actions)), actions] - sample.logprobs

        return max(np.abs(gaps(sample)).max() for sample in samples)
