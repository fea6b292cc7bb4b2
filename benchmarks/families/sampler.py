"""One policy through vLLM: update it, sync it, and measure the log-prob gap."""

import os

import torch

from actors.config import LoraConfig
from actors.rollout.vllm_engine import ENVIRONMENT
from benchmarks.families.outcome import Outcome, reason
from benchmarks.families.roles import plain_model
from orchestrator.stages.sampler_check import NEGLIGIBLE_GAP, ROUNDING_MARGIN
from tests.rollout import remote

PROMPTS = ["the cat", "a", "the same long prompt, " * 4]
UPDATE = 0.05
"""How far an update moves each weight: half as far as a tiny model's weights are from zero."""


def try_sampler(folder: str) -> Outcome:
    """A fault is Parley's only if vLLM runs the saved model rightly by itself."""
    for dtype in ("fp32", "bf16"):
        try:
            full, _ = _trial(folder, dtype, None)
            adapted, merges = _trial(folder, dtype, LoraConfig(rank=2))
            remark = f"LoRA is merged: {merges}" if merges else ""
            if dtype == "fp32":
                return Outcome("works", remark, float(max(full, adapted)))
            return Outcome("works in bf16", remark)
        except Exception as error:
            fault = reason(error)
        try:
            with remote.process() as executor:
                gap = executor.submit(_gap_of_vllm_alone, folder, dtype).result()
        except Exception as error:
            obstacle = reason(error)
            continue
        if gap > {"fp32": NEGLIGIBLE_GAP, "bf16": 0.1}[dtype]:
            return Outcome("differs", f"a mean gap of {gap:.1g} in {dtype}")
        return Outcome("wrong", f"in {dtype}, {fault}")
    return Outcome("cannot run", obstacle)


def _trial(folder: str, dtype: str, lora: LoraConfig | None) -> tuple[float, str | None]:
    """The gap, and why the engine merges adapters, if it does."""
    with remote.process() as executor:
        pair = remote.Pair(executor, "vllm", folder, {"dtype": dtype, "lora": lora}, bucket_mb=1)
        return gap_after_an_update(pair), pair.merges


def gap_after_an_update(pair: remote.Pair, base: bool = False) -> float:
    """The largest gap in fp32, and else the mean one over the noise. Raises if it is too wide.

    With `base`, the update moves a LoRA policy's frozen weights too.
    """
    exact = pair.policy.dtype == "fp32"
    measure, limit = (pair.gap, NEGLIGIBLE_GAP) if exact else (pair.gap_in_noise, ROUNDING_MARGIN)
    torch.manual_seed(0)
    pair.sync()
    before = pair.sample(PROMPTS)
    pair.perturb(UPDATE, base)
    if not measure(before) > limit:
        raise AssertionError("the update is too small to show")
    pair.sync(base or None)
    if not (gap := measure(pair.sample(PROMPTS))) <= limit:
        raise AssertionError(f"the gap is {gap:.2g}, above {limit:g}")
    return gap


@torch.no_grad()
def _gap_of_vllm_alone(folder: str, dtype: str) -> float:
    """The mean gap to transformers when vLLM reads the saved model, with nothing of Parley's."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, SamplingParams

    remote.inspect_models_in_this_process()
    torch.compiler.set_stance("force_eager")
    prompt = list(range(5, 25))
    with remote.picklable_errors():
        llm = LLM(
            folder,
            dtype={"fp32": "float32", "bf16": "bfloat16"}[dtype],
            max_model_len=128,
            enforce_eager=True,
            language_model_only=True,
            skip_tokenizer_init=True,
            distributed_executor_backend="uni",
            compilation_config={"custom_ops": ["-rotary_embedding"]},
            **remote.SMALL_CACHE,
        )
    settings = SamplingParams(seed=0, max_tokens=16, logprobs=0, ignore_eos=True, detokenize=False)
    (found,) = llm.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)[0].outputs
    ids = torch.tensor([[*prompt, *found.token_ids]])
    expected = plain_model(folder)(input_ids=ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    steps = zip(found.token_ids, found.logprobs, expected, strict=True)
    return sum(abs(own[token].logprob - row[token].item()) for token, own, row in steps) / 16
