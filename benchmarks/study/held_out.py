"""Measuring a policy with plain transformers, so that no code under study marks its own work."""

from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from benchmarks.study.design import POLICY

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = Path(__file__).parents[2] / "configs/data/openings-held-out.txt"
SAMPLES, TOKENS = 8, 16


@torch.inference_mode()
def measure(model: str | Path) -> dict[str, float]:
    """The mean sentiment of responses, and their mean KL from the initial policy."""
    tokenizer = AutoTokenizer.from_pretrained(POLICY)
    policy, initial = map(AutoModelForCausalLM.from_pretrained, (model, POLICY))
    prompts = tokenizer(PROMPTS.read_text().splitlines() * SAMPLES, return_tensors="pt").input_ids
    torch.manual_seed(0)
    ids, fresh, caches, kl = prompts, prompts, [None, None], 0.0
    for _ in range(TOKENS):
        outputs = [
            each(fresh, past_key_values=cache, logits_to_keep=1)
            for each, cache in zip((policy, initial), caches, strict=True)
        ]
        caches = [output.past_key_values for output in outputs]
        now, before = (output.logits[:, -1].log_softmax(-1) for output in outputs)
        kl += float((now.exp() * (now - before)).sum(-1).mean())
        fresh = torch.distributions.Categorical(logits=now).sample()[:, None]
        ids = torch.cat([ids, fresh], 1)
    judge = pipeline("text-classification", JUDGE, top_k=None, batch_size=64, device="cpu")
    verdicts = judge(tokenizer.batch_decode(ids, skip_special_tokens=True))
    scores = [each["score"] for pair in verdicts for each in pair if each["label"] == "POSITIVE"]
    return {"reward": fmean(scores), "kl": kl}
