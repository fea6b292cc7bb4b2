"""The study's arms, as overrides of the sentiment recipe."""

from pathlib import Path

POLICY = "distilbert/distilgpt2"
PYTHIA, SMOLLM = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
RESULT = "held-out.json"
SEEDS = [0, 1, 2, 3, 4]
TOKENS = 8
UPDATES, WARMUP = 20, 10
"""Steps in which the policy learns, and those before them in which only a critic does."""

COMMON = [
    "run.in_process=true",
    "run.inspected_samples=0",
    "rollout.engine=transformers",
    f"rollout.max_new_tokens={TOKENS}",
    "checkpoint.every=0",
    "policy.zero_stage=0",
    "data.eval=null",
    "rewards.offset.kind=rule",
    "rewards.offset.function=offset.py:offset",
    # With a constant to bootstrap from, a lower lambda would only starve early tokens.
    "algorithm.lam=1",
    "algorithm.kl_coef=0",
    f"run.steps={UPDATES}",
]
_LEARNED = [
    f"run.steps={WARMUP + UPDATES}",
    f"algorithm.critic_warmup_steps={WARMUP}",
    "critic.zero_stage=0",
    "critic.lr=1e-4",
    "critic.head_lr=1e-3",
]
# The samples of one prompt share its offset, so these arms need no critic.
_GROUPS = ["algorithm.advantage=rloo", "data.prompts_per_step=4", "data.samples_per_prompt=4"]
_STRONG = [*_GROUPS, "algorithm.kl_coef=0.3"]

CRITICS = {
    "native-critic": [*_LEARNED, f"critic.model={POLICY}"],
    "pythia-critic": [*_LEARNED, f"critic.model={PYTHIA}"],
    "smollm2-critic": [*_LEARNED, f"critic.model={SMOLLM}"],
    "constant-critic": ["critic.model=constant", "critic.lr=0", "critic.head_lr=0"],
}
REFERENCES = {
    "no-reference": _GROUPS,
    "native-reference": _STRONG,
    "pythia-reference": [*_STRONG, f"reference.model={PYTHIA}"],
}
ARMS = CRITICS | REFERENCES


def run_folder(study: Path, arm: str, seed: int) -> Path:
    return study / f"{arm}-{seed}"
