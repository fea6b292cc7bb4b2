"""Sampling with vLLM."""

import copy
import itertools
import os
import sysconfig
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any, get_args

import torch

from actors.bridge import PolicyCodec
from actors.config import PolicyConfig, RolloutConfig
from actors.hub import rope_scaling
from actors.hub.source import ModelSource
from actors.models.placement import default_device, resolve_dtype
from actors.rollout.engine import Generation
from actors.rollout.outline import ADAPTER_ID, Outline
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # This worker is the engine's process already.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # The warm-up would compile it, and seeds rule it out.
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def prepare_environment() -> None:
    os.environ.update(ENVIRONMENT | dict(os.environ))
    # Kernels that compile as they start call ninja, and the venv may not have been activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def engine_arguments(
    config: RolloutConfig, policy: PolicyConfig, longest: int, on_gpu: bool
) -> dict[str, Any]:
    source = ModelSource.resolve("policy", policy)
    text = source.config.get_text_config()
    trained = {"vocab_size": text.vocab_size} | rope_scaling.settings_of(source.config)
    if longest > (getattr(text, "max_position_embeddings", None) or longest):  # By max_length.
        trained["max_position_embeddings"] = longest
    arguments: dict[str, Any] = {
        "model": source.base,
        "revision": source.revision,
        "hf_overrides": partial(_as_trained, trained),
        "language_model_only": True,
        "trust_remote_code": policy.trust_remote_code,
        "load_format": "dummy",  # Every weight comes from the trainer.
        "dtype": str(resolve_dtype(policy.dtype)).removeprefix("torch."),
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        "max_model_len": longest,
        "max_num_batched_tokens": config.token_budget,
        "max_num_seqs": min(config.max_sequences or 256, config.token_budget),
        "tensor_parallel_size": config.tensor_parallel,
        "distributed_executor_backend": "mp" if config.tensor_parallel > 1 else "uni",
        "worker_extension_cls": "actors.rollout.vllm_worker.Extension",
        "weight_transfer_config": {"backend": "parley"},
        "enforce_eager": not on_gpu,
    }
    if on_gpu:
        # A sync needs room for the policy's weights beside the engine's.
        usual = (0.6 if config.group else 0.85) * min(config.gpus or 1, 1)
        arguments["gpu_memory_utilization"] = config.memory_share or usual
        arguments["enable_sleep_mode"] = config.group is not None
    else:
        # The CPU's kernel rotates only the first head of latent attention.
        arguments["compilation_config"] = {"custom_ops": ["-rotary_embedding"]}
    return arguments | config.engine_args


def _as_trained(settings: dict[str, Any], config: Any) -> Any:
    """vLLM reads the base model's files. The trainer's `settings` may differ from those, and it
    sends no quantized weights.
    """
    config.get_text_config().update(copy.deepcopy(settings))
    for each in (config, config.get_text_config()):
        each.head_dtype = "float32"  # bf16 would round a logit of 20 to a multiple of 0.125.
        vars(each).pop("quantization_config", None)
    return config


def lora_arguments(
    outline: Outline, arguments: dict[str, Any], on_gpu: bool
) -> dict[str, Any] | str:
    """What an engine with these `arguments` needs to run the adapters, or why it cannot."""
    from vllm import EngineArgs
    from vllm.config.lora import MaxLoRARanks
    from vllm.model_executor.model_loader import get_model_cls
    from vllm.model_executor.models import supports_lora

    rank = max(len(adapter.a) for adapter in outline.adapters.values())
    ranks = [each for each in get_args(MaxLoRARanks) if each >= rank]
    if not arguments.get("enable_lora", True):
        return "engine_args.enable_lora is false"
    if not ranks:
        return f"vLLM takes no adapter of rank {rank}"
    if on_gpu and arguments["dtype"] == "float32":
        return "vLLM's LoRA kernels do not run in fp32"
    known = {each.name for each in fields(EngineArgs)} & arguments.keys()
    model = EngineArgs(**{key: arguments[key] for key in known}).create_model_config()
    if not supports_lora(get_model_cls(model)):
        return "vLLM has no LoRA for this architecture"
    layers = sorted({_layer(name) for name in outline.saved_names.values()})
    return {"enable_lora": True, "max_lora_rank": ranks[0], "lora_target_modules": layers}


def _layer(weight: str) -> str:
    """Its name as `lora.targets` has it, such as q_proj."""
    return weight.split(".")[-2]


class VllmEngine:
    def __init__(
        self,
        config: RolloutConfig,
        policy: PolicyConfig,
        codec: PolicyCodec,
        vocab_size: int,
        longest: int,
        interruptible: bool,
    ) -> None:
        prepare_environment()
        from vllm import LLM

        self._config = config
        self._codec = codec
        self._streams = interruptible or bool(codec.stop_strings)
        on_gpu, dtype = default_device().type == "cuda", resolve_dtype(policy.dtype)
        arguments = engine_arguments(config, policy, longest, on_gpu)
        if interruptible:  # An evaluation, or a turn of an old episode, must not queue behind all.
            arguments = {"scheduling_policy": "priority"} | arguments
        outline = Outline.of(policy, vocab_size, dtype) if policy.lora else None
        for_lora = lora_arguments(outline, arguments, on_gpu) if outline else {}
        self.merges = for_lora if isinstance(for_lora, str) else None
        if not isinstance(for_lora, str):
            arguments = for_lora | arguments
        if arguments["enforce_eager"]:
            # vLLM would still compile one line of its sampler, at a cost of many seconds.
            torch.compiler.set_stance("force_eager")
        self._can_sleep = arguments.get("enable_sleep_mode", False)
        self._sleeping: set[str] = set()
        self._names = itertools.count()
        self._running: dict[str, Generation] = {}
        self._llm = LLM(**arguments)
        self._llm.collective_rpc("shape_logits", args=(vocab_size, config.temperature))
        self._adapter: Any = None
        """What makes a request use the adapters."""
        if outline and not self.merges:
            self._try_adapters(outline)

    def _try_adapters(self, outline: Outline) -> None:
        from vllm.lora.request import LoRARequest

        by_rank = self._llm.collective_rpc("try_adapters", args=(outline,))
        if misfits := sorted({_layer(target) for targets in by_rank for target in targets}):
            self.merges = f"vLLM cannot adapt {', '.join(misfits)}"
        else:
            # vLLM reads the path only if it has lost the adapter, and then fails.
            self._adapter = LoRARequest("policy", ADAPTER_ID, os.devnull)

    def set_temperature(self, temperature: float) -> None:
        self._config = replace(self._config, temperature=temperature)
        self._llm.collective_rpc("set_temperature", args=(temperature,))

    def connect(self, channels: Sequence[tuple[ChannelInfo, int]]) -> None:
        members = [(asdict(info), member) for info, member in channels]
        self._llm.init_weight_transfer_engine({"init_info": {"members": members}})

    def receive(self, version: int, needs_base: bool) -> None:
        merge = self._adapter is None
        update = {"version": version, "needs_base": needs_base, "merge": merge}
        self._wake("weights")
        self._llm.start_weight_update()
        self._llm.update_weights({"update_info": update})
        self._llm.finish_weight_update()
        failures = set(self._llm.collective_rpc("end_sync", args=(merge,))) - {None}
        if self._llm.reset_prefix_cache():
            self._llm.collective_rpc("discard_cache")
        else:
            failures.add("vLLM kept prefixes that the old weights had computed")
        if failures:
            raise SyncFailed("; ".join(sorted(failures)))

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, generation: Generation) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        settings = SamplingParams(
            # The same seed again would tie the rest of a response to its first actions.
            seed=generation.request.seed + len(generation.action_ids),
            # Extension.shape_logits has applied the config's temperature.
            temperature=generation.sampling.temperature / self._config.temperature,
            top_p=generation.sampling.top_p,
            top_k=generation.sampling.top_k or 0,
            max_tokens=generation.remaining,
            ignore_eos=True,
            stop_token_ids=list(self._codec.stop_ids),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind["DELTA" if self._streams else "FINAL_ONLY"],
        )
        name, prompt = str(next(self._names)), {"prompt_token_ids": generation.context}
        self._llm.llm_engine.add_request(
            name, prompt, settings, lora_request=self._adapter, priority=generation.request.key.step
        )
        self._running[name] = generation

    def abort(self) -> list[Generation]:
        running, self._running = self._running, {}
        self._llm.llm_engine.abort_request(list(running))
        return list(running.values())

    def step(self) -> list[Generation]:
        engine, ended = self._llm.llm_engine, []
        for output in engine.step():
            generation, new = self._running[output.request_id], output.outputs[0]
            generation.action_ids += new.token_ids
            steps = zip(new.token_ids, new.logprobs, strict=True)
            generation.logprobs += [options[action].logprob for action, options in steps]
            if not output.finished:
                if not generation.stops(new.token_ids):
                    continue
                engine.abort_request([output.request_id])
            ended.append(self._running.pop(output.request_id))
        return ended

    def sleep(self) -> None:
        if self._can_sleep and "weights" not in self._sleeping:
            self._wake("kv_cache")  # vLLM ignores a request to sleep while it is half awake.
            self._llm.sleep(level=1)
            self._sleeping = {"weights", "kv_cache"}

    def wake(self) -> None:
        self._wake("weights")
        self._wake("kv_cache")

    def _wake(self, part: str) -> None:
        if part in self._sleeping:
            self._sleeping.remove(part)
            self._llm.wake_up([part] if self._sleeping else None)
