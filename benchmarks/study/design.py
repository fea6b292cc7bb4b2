"""The study's tasks and arms, as overrides of the sentiment recipe."""

from dataclasses import dataclass
from pathlib import Path

POLICY, FOREIGN = "distilbert/distilgpt2", "EleutherAI/pythia-70m"
RESULT = "held-out.json"
UPDATES, WARMUP = 20, 10
"""Steps in which the policy learns, and those before them in which only a critic does."""

COMMON = ["rollout.engine=transformers", "checkpoint.every=0", "data.eval=null"]
ARMS = {
    "native": [f"critic.model={POLICY}"],
    "foreign-critic": [f"critic.model={FOREIGN}"],
    "foreign-reference": [f"critic.model={POLICY}", f"reference.model={FOREIGN}"],
    # The controls. With nothing to bootstrap from, a lower lambda would only starve early tokens.
    "constant-value": [
        "critic.model=constant",
        "critic.lr=0",
        "critic.head_lr=0",
        "algorithm.lam=1",
    ],
    "no-reference": [f"critic.model={POLICY}", "algorithm.kl_coef=0"],
    # The native critic's model behind the bridge, to tell the bridge's part from the model's.
    "twin-critic": ["critic.model=twin"],
}


@dataclass(frozen=True)
class Task:
    overrides: list[str]
    arms: list[str]


TASKS = {
    # It stops short of the ceiling, at which every arm would look alike.
    "sentiment": Task(
        [f"run.steps={UPDATES}"],
        ["native", "foreign-critic", "foreign-reference", "constant-value", "no-reference"],
    ),
    "offset": Task(
        [
            f"run.steps={WARMUP + UPDATES}",
            f"algorithm.critic_warmup_steps={WARMUP}",
            "rewards.offset.kind=rule",
            f"rewards.offset.function={Path(__file__).with_name('offset.py')}:offset",
            "critic.lr=1e-4",
            "critic.head_lr=1e-3",
        ],
        ["native", "foreign-critic", "twin-critic", "constant-value"],
    ),
}
