"""`python -m benchmarks.families.margin [MODEL_TYPE or HUB_NAME ...]`: the gap over the noise.

In bf16 and with vLLM, for an engine that is the policy, and for one with a stale layer.
"""

import os
import sys

import torch
import transformers

from benchmarks.families.tiny import tiny_family
from tests.rollout import remote

MODELS = (
    *("qwen3", "qwen3_moe", "qwen3_5", "gemma3", "gemma4", "glm4_moe", "deepseek_v3", "mixtral"),
    *("gpt_oss", "mistral3", "llama4", "phi3"),
    *("distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"),
)
PROMPTS = ["The movie was", "def mean(values):", "Q: What is 12 times 7? A:", "Il était une fois"]
LAGS = (0.01, 0.1, 0.3, 1.0)
"""How far the first layer has moved on without the engine, as a share of its weights' size."""


@torch.no_grad()
def margins(model: str) -> list[float]:
    folder = model if "/" in model else tiny_family(model)
    with remote.process() as executor:
        settings = {"bucket_mb": 64, "max_new_tokens": 32, "ignore_eos": True}
        pair = remote.Pair(executor, "vllm", folder, {"dtype": "bf16"}, **settings)
        pair.sync()
        samples = pair.sample(PROMPTS, seeds=range(8))
    found = [pair.gap_in_noise(samples)]
    layer = {p: p.clone() for name, p in pair.model.backbone.named_parameters() if ".0." in name}
    for lag in LAGS:
        torch.manual_seed(0)
        for weight, synced in layer.items():
            weight.copy_(synced + lag * synced.square().mean().sqrt() * torch.randn_like(synced))
        found.append(pair.gap_in_noise(samples))
    return found


def main() -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    transformers.logging.set_verbosity_error()
    print("| Model | In sync |", " | ".join(f"Stale by {lag:.0%}" for lag in LAGS), "|")
    for model in sys.argv[1:] or MODELS:
        print(f"| {model} |", " | ".join(f"{each:.1f}" for each in margins(model)), "|", flush=True)


if __name__ == "__main__":
    main()
