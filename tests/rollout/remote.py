"""A rollout worker in a process of its own, as it is in a run, and a sender for it in this one."""

import contextlib
import gc
import operator
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import torch

from actors.bridge import PolicyCodec, Row, Vocabulary
from actors.config import PolicyConfig, RolloutConfig
from actors.models.loading import load_language_model
from actors.models.placement import default_device, resolve_dtype
from actors.models.rounding import rounded_otherwise
from actors.roles.rollout import Rollout
from actors.rollout import transformers_engine
from actors.types.trajectory import Key, Request
from actors.weight_sync.channel_info import SyncFailed
from actors.weight_sync.receiver import Weights
from actors.weight_sync.sender import WeightSender
from orchestrator.stages.sampler_check import logprob_gap

_SLOW_IMPORTS = [
    *("vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.v1.worker.cpu_model_runner"),
    *(
        "vllm.model_executor.layers.quantization.online.base",
        "actors.rollout.vllm_worker",
        "actors.rollout.transformers_engine",
        "peft",
    ),
]
SMALL_CACHE = (
    {"gpu_memory_utilization": 0.2}
    if torch.cuda.is_available()
    else {"num_gpu_blocks_override": 128}
)
_rollout = None


def process():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    context = get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload([__name__, *_SLOW_IMPORTS])
    return ProcessPoolExecutor(1, context)


def inspect_models_in_this_process():
    """vLLM would import itself again in another, for each architecture that is new to its cache."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = operator.call


@contextlib.contextmanager
def picklable_errors():
    try:
        yield
    except ValueError as error:  # pydantic's are not.
        raise ValueError(str(error)) from error


def _start(config, policy, interruptible):
    global _rollout
    if hasattr(getattr(_rollout, "engine", None), "_llm"):
        _rollout.engine._llm.llm_engine.engine_core.shutdown()
    _rollout = None
    gc.collect()
    if config.engine == "vllm":
        inspect_models_in_this_process()
    with picklable_errors():
        _rollout = Rollout(config, policy, 128 - config.max_new_tokens, interruptible)
    if interruptible and config.engine == "transformers":
        _rollout.engine._shortest_run = transformers_engine.RUN_FOR_EACH_READ = 0


def _call(method, *args):
    return getattr(_rollout, method)(*args)


def _look(function):
    return function(_rollout.engine)


def change_by_adapter(name, engine):
    """What the adapter that the engine computes with adds to the weight of that layer."""
    if hasattr(engine, "model"):
        layer = engine.model.pretrained.get_submodule(name)
        a, b = layer.lora_A.default.weight, layer.lora_B.default.weight * layer.scaling["default"]
    else:
        (layer,) = engine._llm.apply_model(lambda model: model.get_submodule(name))
        a, b = layer.lora_a_stacked[0][0, 0], layer.lora_b_stacked[0][0, 0]
    return (b.double() @ a.double()).detach().cpu()


def _generate_briefly(requests, version):
    with patch.multiple("actors.roles.rollout", SHORTEST_CALL=-1, LONGEST_CALL=-1):
        return _rollout.generate(requests, version)


def _unmissed(version):
    receiver = _rollout.engine._llm.collective_rpc(lambda w: w.weight_transfer_engine._receiver)[0]
    weights, merge = receiver.receive(version, needs_base=True), bool(_rollout.engine.merges)
    whole = {name: each.clone() for name, each in weights.as_saved(merge)}

    def passes_without(withheld):
        rest = ((name, each.clone()) for name, each in whole.items() if name != withheld)
        fewer = Weights({} if merge else weights.adapters, rest, architecture=None)
        with patch.object(receiver, "receive", return_value=fewer), contextlib.suppress(SyncFailed):
            _rollout.receive(version)
        return _rollout.version == version

    unmissed = list(filter(passes_without, whole))
    assert passes_without(None)
    return unmissed


class Pair:
    def __init__(self, executor, engine, model, policy=None, interruptible=False, **settings):
        self.executor = executor
        self.policy = PolicyConfig(model=model, **{"dtype": "fp32"} | (policy or {}))
        usual = {"max_new_tokens": 12, "bucket_mb": 0.02, "sync_timeout": 120}
        settings["engine_args"] = SMALL_CACHE | settings.get("engine_args", {})
        self.config = RolloutConfig(engine=engine, **usual | settings)
        starting = executor.submit(_start, self.config, self.policy, interruptible)
        self.vocabulary = Vocabulary.load("policy", self.policy)
        self.load(self.policy)
        starting.result()
        self.merges = self.look(operator.attrgetter("merges"))
        self.connect()

    def load(self, policy):
        """A new trainer for the same engine. `connect` it."""
        self.policy, self.version = policy, -1
        self.model = load_language_model("policy", policy, vocab_size=self.vocabulary.size)
        self.model.to(default_device())
        dtype = resolve_dtype(policy.dtype)
        self.sender = WeightSender(
            self.model, lambda _: contextlib.nullcontext(), dtype, self.config
        )

    def call(self, method, *args):
        return self.executor.submit(_call, method, *args)

    def look(self, function):
        """What `function` returns for the engine, in the engine's process."""
        return self.executor.submit(_look, function).result()

    def connect(self, window=None):
        """On a GPU the two processes share a device, which only the window allows."""
        window = torch.cuda.is_available() if window is None else window
        (info,) = self.sender.open("127.0.0.1", int(not window), int(window))
        self.call("connect", [(info, 1)]).result()

    def sync(self, everything=None, resume=False):
        self.version += 1
        if everything is None:
            everything = self.version == 0 or bool(self.merges)
        receiving = self.call("receive", self.version, resume)
        try:
            return self.sender.send(self.version, everything)
        finally:
            receiving.result()

    def unmissed(self):
        """The tensors without which vLLM takes a sync all the same. It ends with a whole one."""
        trying = self.executor.submit(_unmissed, self.version)
        self.sender.send(self.version, everything=True)
        return trying.result()

    def step(self, requests=()):
        """A call of `generate` that has time for only one step of the engine."""
        return self.executor.submit(_generate_briefly, requests, self.version).result()

    def generate(self, requests):
        """Call the role until it has answered these. In the order of their keys."""
        found = self.call("generate", requests, self.version).result()
        deadline = time.monotonic() + 120
        while len(found) < len(requests):
            assert time.monotonic() < deadline, "the engine has lost a request"
            found += self.call("generate", [], self.version).result()
        found.sort(key=lambda each: each.key)
        assert [each.key for each in found] == sorted(request.key for request in requests)
        return found

    def sample(self, prompts, seeds=(0, 1, 2, 3)):
        return self.generate(
            [
                Request(Key(1, group, sample), row, seed)
                for group, row in enumerate(map(Row, prompts))
                for sample, seed in enumerate(seeds)
            ]
        )

    @torch.no_grad()
    def perturb(self, scale=0.1, base=False):
        """Move every tensor. Under LoRA, only the adapters unless `base`."""
        for tensor in dict.fromkeys(self.model.state_dict(keep_vars=True).values()):
            if tensor.requires_grad or (
                tensor.is_floating_point() and (base or not self.policy.lora)
            ):
                tensor.add_(torch.randn_like(tensor), alpha=scale)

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

    @torch.no_grad()
    def gap_in_noise(self, samples):
        """The mean gap as a multiple of the policy's rounding noise, as a run compares the two."""
        codec = PolicyCodec(self.vocabulary, self.policy, self.config)
        sequences = [codec.encode(sample.transcript) for sample in samples]
        plain = self.model(sequences)[0]
        with rounded_otherwise(self.model, resolve_dtype(self.policy.dtype)):
            noise = (self.model(sequences)[0] - plain).abs().mean().item()
        return logprob_gap(samples, [plain.cpu().numpy()]) / noise
