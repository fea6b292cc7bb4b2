"""Parley against TRL, in turn, on the same work. The first step of each is a warm-up."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from actors.models.flops import matrix_rate
from benchmarks.watch import peak_memory
from orchestrator.config.loader import load
from orchestrator.config.schema import TrainConfig
from orchestrator.data import load_prompts

WORKLOADS = {"distinct": "1.12.0", "grouped": "1.12.0", "long": "1.12.0", "grpo": "1.20.0"}
"""Each with its release of TRL. Those after 1.12 have no PPO."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a prompt file, whose first rows are used")
    parser.add_argument("overrides", nargs="*", help="settings for Parley, as key=value")
    parser.add_argument("--prompt-key", default="question")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--trl", type=Path, default=Path("build/trl"), help="where to install")
    parser.add_argument("--without-trl", action="store_true")
    args = parser.parse_args()
    for release in {WORKLOADS[workload] for workload in args.workloads}:
        if not args.without_trl and not (args.trl / release).exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
            subprocess.run([*pip, str(args.trl / release), f"trl=={release}"], check=True)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rate = matrix_rate(torch.float32, 8192 if torch.cuda.is_available() else 2048, tries=15)
    print(f"matrix rate: {rate / 1e9:.0f} GFLOP/s in fp32")
    with tempfile.TemporaryDirectory() as scratch:
        sizes = save_reward_model(args.model, Path(scratch, "reward"))
        for workload in args.workloads:
            compare(workload, args, Path(scratch, workload), sizes, rate)


def save_reward_model(name: str, folder: Path) -> tuple[int, int]:
    """Returns the sizes of the model's layers and of its output matrix."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    embedding = model.get_input_embeddings().weight.numel()
    return model.num_parameters(exclude_embeddings=True), embedding


def compare(
    workload: str, args: argparse.Namespace, folder: Path, sizes: tuple[int, int], rate: float
) -> None:
    folder.mkdir()
    config = load(TrainConfig, f"bench/{workload}", args.overrides)
    data, reward = config.data, str(folder.with_name("reward"))
    rows = itertools.islice(load_prompts(args.prompts, args.prompt_key), data.prompts_per_step)
    prompts = [row.prompt for row in rows]
    lines = (json.dumps({data.prompt_key: prompt}) + "\n" for prompt in prompts)
    (folder / "prompts.jsonl").write_text("".join(lines))

    settings = {
        "run.dir": folder / "run",
        "run.steps": args.steps,
        "data.train": folder / "prompts.jsonl",
        "policy.model": args.model,
    }
    if ppo := config.algorithm.advantage == "gae":
        settings["rewards.random.model"] = reward
    overrides = [*(f"{key}={value}" for key, value in settings.items()), *args.overrides]
    memory = run(folder, "parley", "train", f"bench/{workload}", *overrides)
    steps = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))[1:]

    def typical(key: str) -> float:
        return float(median(step[key] for step in steps))

    def listed(prefix: str) -> dict[str, float]:
        return {
            key.removeprefix(prefix): typical(key) for key in steps[0] if key.startswith(prefix)
        }

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    responses = typical("response/length") * len(prompts) * data.samples_per_prompt
    tokens = sum(map(len, tokenizer(prompts)["input_ids"])) + responses
    # Two passes forward, and one forward and back. PPO's critic and reward model double that,
    # but for the output matrix.
    needed = (20 if ppo else 10) * sizes[0] * tokens + 10 * sizes[1] * responses
    seconds = typical("time/step")
    outside = median(
        step["time/step"] - sum(v for key, v in step.items() if key.startswith("time/role/"))
        for step in steps
    )
    bridge = sum(v for key, v in listed("bridge/").items() if key.endswith("/seconds"))

    def show(name: str, seconds: float, memory: float) -> None:
        share = needed / rate / seconds
        print(f"  {name:6} {seconds:6.1f} s  {memory:.1f} GiB  {share:.0%} of the matrix rate")

    length = typical("response/length")
    print(f"\n{workload}: {needed / 1e12:.2f} TFLOP a step, {length:.0f} tokens a response")
    show("Parley", seconds, memory)
    for label in ("phase", "role"):
        print(f"    by {label}:", *(f"{k} {v:.2f}" for k, v in listed(f"time/{label}/").items()))
    print("    MFU:", *(f"{k[:-4]} {v:.0%}" for k, v in listed("speed/").items() if "/mfu" in k))
    print(f"    Ray, driver and sync {outside / seconds:.1%}, bridge {bridge / seconds:.2%}")
    print(
        f"    largest log-prob gap {max(step['rollout/logprob_gap'] for step in steps):.1e}",
        flush=True,
    )
    if args.without_trl:
        return

    work: dict[str, Any] = {"model": args.model, "reward": reward, "steps": args.steps}
    work |= {key: getattr(config.rollout, key) for key in ("max_new_tokens", "ignore_eos")}
    work |= {"ppo": ppo, "kl_coef": config.algorithm.kl_coef, "samples": data.samples_per_prompt}
    (folder / "work.json").write_text(json.dumps(work | {"prompts": prompts}))
    trl = args.trl / WORKLOADS[workload]
    memory = run(folder, "benchmarks.trl_step", str(folder), PYTHONPATH=str(trl))
    theirs = median(json.loads((folder / "laps.json").read_text())[1:])
    show("TRL", theirs, memory)
    print(f"  Parley is {theirs / seconds:.2f} times as fast", flush=True)


def run(folder: Path, module: str, *arguments: str, **environment: str) -> float:
    """Returns the command's peak memory."""
    with (folder / "output").open("w") as log:
        command = [sys.executable, "-m", module, *arguments]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
    memory = peak_memory(process)
    if process.returncode:
        raise SystemExit((folder / "output").read_text())
    return memory


if __name__ == "__main__":
    main()
