"""The memory estimate beside the measured peak: `python -m benchmarks.memory [--ranks 2]`.

The real trainer makes two updates on the CPU: a token's, so that Adam's moments exist, and one of
two full micro-batches. torch's profiler records every allocation and release of a tensor, and the
peak is their largest running sum.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import transformers
from torch.profiler import ProfilerActivity, profile, record_function

from actors.bridge import Tokens
from actors.config import LoraConfig, TrainerConfig
from actors.dry_load import shape_of
from actors.models.loading import load_language_model
from actors.rendezvous import World, serve_store
from actors.training.engine import weights_dtype
from actors.training.trainer import Trainer
from orchestrator.plan.memory import Workload, footprint

_DEEP = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8, "head_dim": 32}
_WIDE = {"hidden_size": 640, "intermediate_size": 2240, "num_hidden_layers": 3}
SHAPES = {
    "deep": ("qwen3", _DEEP | {"num_attention_heads": 8, "vocab_size": 1024}, 1024),
    "wide": ("llama", _WIDE | {"num_attention_heads": 8, "vocab_size": 2048}, 128),
    "vocabulary": ("gpt2", {"n_embd": 128, "n_layer": 4, "n_head": 2, "vocab_size": 50257}, 256),
}
"""A family, its sizes, and the tokens of a micro-batch. Activations take the most memory in the
first, the optimizer in the second, and the embedding and logits in the third."""
VARIANTS = {
    **{f"stage {stage}": {"zero_stage": stage} for stage in range(4)},
    "fp32": {"dtype": "fp32"},
    "checkpointing": {"gradient_checkpointing": True},
    "lora": {"lora": LoraConfig(rank=16)},
}
_LENGTH, _PROMPT, _MICRO_BATCHES = 64, 16, 2
# The models are small, since most CPUs are slow in bf16. The usual bucket would hide them.
_DEEPSPEED = {"zero_optimization": {"reduce_bucket_size": 2**16}}


def save_model(folder, family, sizes):
    config = transformers.AutoConfig.for_model(family, **sizes)
    if hasattr(config, "num_key_value_heads"):
        config.num_key_value_heads = max(config.num_attention_heads // 4, 1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def compare(world, folder, tokens, **settings):
    """The estimate and the measured peak, in bytes."""
    settings = {"dtype": "bf16", "micro_batch_tokens": tokens, "workers": world.size} | settings
    config = TrainerConfig(model=str(folder), deepspeed=_DEEPSPEED, **settings)
    vocabulary = transformers.AutoConfig.from_pretrained(folder).vocab_size
    shape = shape_of(load_language_model("model", config, vocab_size=vocabulary, dry=True))
    step = _MICRO_BATCHES * tokens * world.size
    workload = Workload(config, shape, config.dtype, _LENGTH, step, 1 - _PROMPT / _LENGTH)
    estimate = sum(footprint(workload, gpu=None).phases["train"].values())
    return estimate, _measure(world, config, vocabulary)


def _measure(world, config, vocabulary):
    count = _MICRO_BATCHES * config.token_budget // _LENGTH
    rows = np.random.default_rng(0).integers(vocabulary, size=(count, _LENGTH), dtype=np.int32)
    reads = np.arange(_PROMPT - 1, _LENGTH - 1, dtype=np.int32)
    examples = [[Tokens(ids, _PROMPT, reads)] for ids in rows]
    gc.collect()  # What an earlier trainer left must not be released during the profile.
    gc.freeze()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        dtype = weights_dtype(config)
        model = load_language_model("model", config, vocab_size=vocabulary, dtype=dtype)
        for parameter in model.parameters():  # The profiler misses mapped files, and other threads.
            parameter.data = parameter.data.clone()
        trainer = Trainer("model", model, config, world)
        with record_function("updates"):
            for batch in ([[Tokens(rows[0, :2], 1, reads[:1] * 0)]], examples):
                trainer.optimize(batch, lambda _, output: {"loss": -output[0].mean()}, 1.0)
    gc.unfreeze()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    began = next(event.start_ns() for event in events if event.name() == "updates")
    changes = [event for event in events if event.name() == "[memory]"]
    held = itertools.accumulate(event.nbytes() for event in changes)
    return max(now for event, now in zip(changes, held, strict=True) if event.start_ns() > began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    arguments = parser.parse_args()
    ranks = arguments.ranks
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))
    _store, address = serve_store("127.0.0.1", 600)
    worlds = [World(rank, ranks, address) for rank in range(ranks)] if ranks > 1 else [World()]
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in worlds]
    for name in arguments.shapes:
        family, sizes, tokens = SHAPES[name]
        with tempfile.TemporaryDirectory() as folder:
            save_model(folder, family, sizes)
            for variant in arguments.variants:
                calls = [
                    pool.submit(compare, world, folder, tokens, **VARIANTS[variant])
                    for pool, world in zip(pools, worlds, strict=True)
                ]
                estimate, peak = max(call.result() for call in calls)
                figures = f"estimate {estimate / 2**20:5.0f} MiB, measured {peak / 2**20:5.0f} MiB"
                print(f"{name:11} {variant:14} {figures}  {estimate / peak - 1:+.0%}", flush=True)


if __name__ == "__main__":
    main()
