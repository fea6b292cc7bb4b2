"""Time the policy's update on random weights, beside a plain transformers and DeepSpeed loop."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from omegaconf import OmegaConf

from actors.config import PolicyConfig
from actors.models.flops import FlopMeter
from actors.models.placement import default_device, resolve_dtype
from actors.types.transcript import Floats, Tokens
from benchmarks.train import loops
from benchmarks.train.timing import Timing, timed

_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
SHAPES = {
    "30m": (4, 512, 1408, 8, 2, 32_000),
    "0.5b": (24, 896, 4864, 14, 2, 151_936),
    "1.5b": (28, 1536, 8960, 12, 2, 151_936),
    "3b": (36, 2048, 11008, 16, 2, 151_936),
}


def arguments() -> argparse.Namespace:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        "python -m benchmarks.train",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("settings", nargs="*", help="of the policy, such as gradient_checkpointing=true")
    shapes = f"{', '.join(SHAPES)}, or these numbers with commas: {', '.join(_KEYS)}"
    add("--shape", default="1.5b" if on_gpu else "30m", help=shapes)
    add("--prompts", type=int, default=32 if on_gpu else 4, help="in the batch")
    add("--samples", type=int, default=1, help="for each prompt")
    add("--prompt-tokens", type=int, default=500 if on_gpu else 128, help="of each prompt")
    add("--response-tokens", type=int, default=1500 if on_gpu else 384, help="of each sample")
    add("--plain-rows", type=int, default=4, help="sequences in a micro-batch of the plain loop")
    add("--steps", type=int, default=3, help="after one to warm up")
    add("--compile", action="store_true", help="also time it with norms and MLPs compiled")
    add("--profile", type=Path, help="write a Chrome trace of one more of Parley's updates")
    args = parser.parse_args()
    if args.prompts * args.samples % args.plain_rows:
        parser.error("--plain-rows must divide the number of sequences")
    numbers = SHAPES.get(args.shape) or args.shape.split(",")
    if len(numbers) != len(_KEYS) or not all(str(number).isdigit() for number in numbers):
        parser.error(f"--shape must be {shapes}")
    args.shape = dict(zip(_KEYS, map(int, numbers), strict=True))
    return args


def main() -> None:
    args = arguments()
    settings: Any = OmegaConf.to_container(OmegaConf.from_dotlist(args.settings))
    batch, advantages = random_batch(args)
    with tempfile.TemporaryDirectory() as folder:
        config = PolicyConfig(**{"model": folder, "micro_batch_tokens": 8192} | settings)
        flops = save_model(args, config)
        work = config, batch, advantages
        contenders = {
            "plain": partial(loops.plain, *work, args.plain_rows),
            "Parley": partial(loops.parley, *work),
        }
        if args.compile:
            contenders["compiled"] = partial(loops.parley, *work, compiled=True)
        timings: dict[str, Timing] = {}
        for name, build in contenders.items():
            trace = args.profile if name == "Parley" else None
            # A process for each, because DeepSpeed does not give its memory back.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                timings[name] = process.submit(timed, build, config, args.steps, trace).result()

    tokens, rate = sum(len(each.ids) for each in batch), max(t.peak_rate for t in timings.values())
    print(
        f"\n{tokens:,} tokens and {flops / 1e12:.2f} TFLOP, at a peak of {rate / 1e12:.3g} TFLOP/s"
    )
    for name, (seconds, norm, _, gib) in timings.items():
        print(
            f"{name:9}{seconds:7.2f} s{tokens / seconds:9,.0f} tokens/s"
            f"  MFU {flops / rate / seconds:4.0%}  {timings['plain'].seconds / seconds:.2f} x plain"
            f"  gradient norm {norm:.6g}" + f"  {gib:.1f} GiB" * bool(gib)
        )


def random_batch(args: argparse.Namespace) -> tuple[list[Tokens], list[Floats]]:
    random, first, length = np.random.default_rng(0), args.prompt_tokens, args.response_tokens
    ids = partial(random.integers, 0, args.shape["vocab_size"], dtype=np.int32)
    reads = np.arange(first - 1, first - 1 + length, dtype=np.int32)
    batch = [
        Tokens(np.concatenate([prompt, ids(length)]), first, reads)
        for prompt in ids((args.prompts, first))
        for _ in range(args.samples)
    ]
    advantages = random.standard_normal((len(batch), length), np.float32)
    return batch, list(advantages / advantages.size)


def save_model(args: argparse.Namespace, config: PolicyConfig) -> float:
    """Returns the FLOPs of an update that computes each prompt once."""
    first, last = args.prompt_tokens, args.prompt_tokens + args.response_tokens
    shape = transformers.AutoConfig.for_model(
        "qwen2", **args.shape, max_position_embeddings=last, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    dtype = resolve_dtype(config.dtype)
    with default_device():
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=dtype)
    model.save_pretrained(config.model)
    spans = [range(first), *[range(first, last - 1)] * args.samples]
    flops = FlopMeter(model, dtype).forward(spans, logits=args.samples * args.response_tokens)
    del model
    torch.cuda.empty_cache()
    return 3 * args.prompts * flops


if __name__ == "__main__":
    main()
