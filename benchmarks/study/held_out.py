"""Measuring a policy with plain transformers, so that no code under study marks its own work."""

from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from benchmarks.study.design import POLICY, TOKENS

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = Path(__file__).parents[2] / "configs/data/openings-held-out.txt"
SAMPLES, KL_SAMPLES = 8, 2
"""For each prompt. The KL is exact at each position, so it needs fewer."""


@torch.inference_mode()
def measure(model: str | Path) -> dict[str, float]:
    """The mean sentiment of responses, and their mean KL from the initial policy."""
    tokenizer = AutoTokenizer.from_pretrained(POLICY)
    policy, initial = map(AutoModelForCausalLM.from_pretrained, (model, POLICY))
    prompts = PROMPTS.read_text().splitlines()
    ids = fresh = tokenizer(prompts * SAMPLES, return_tensors="pt").input_ids
    compared = len(prompts) * KL_SAMPLES
    torch.manual_seed(0)
    caches, kl = [None, None], 0.0
    for _ in range(TOKENS):
        outputs = [
            policy(fresh, past_key_values=caches[0], logits_to_keep=1),
            initial(fresh[:compared], past_key_values=caches[1], logits_to_keep=1),
        ]
        caches = [output.past_key_values for output in outputs]
        now, before = (output.logits[:, -1].log_softmax(-1) for output in outputs)
        kl += float((now[:compared].exp() * (now[:compared] - before)).sum(-1).mean())
        drawn = torch.searchsorted(now.exp().cumsum(-1), torch.rand(len(now), 1))
        fresh = drawn.clamp(max=now.shape[-1] - 1)
        ids = torch.cat([ids, fresh], 1)
    judge = pipeline("text-classification", JUDGE, top_k=None, batch_size=64, device="cpu")
    verdicts = judge(tokenizer.batch_decode(ids, skip_special_tokens=True))
    scores = [each["score"] for pair in verdicts for each in pair if each["label"] == "POSITIVE"]
    return {"reward": fmean(scores), "kl": kl}


if __name__ == "__main__":
    print(f"The initial policy's held-out sentiment: {measure(POLICY)['reward']:.2f}")
