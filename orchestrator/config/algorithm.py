"""Settings of the `algorithm` section."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from actors.config import LossConfig
from actors.settings import bounded


@dataclass(kw_only=True)
class AlgorithmConfig(LossConfig):
    """How samples become updates."""

    advantage: Literal["gae", "grpo", "rloo", "reinforce++"] = "gae"
    """The advantage estimator. Only `gae` starts a critic."""
    gamma: float = bounded(1.0, at_least=0, at_most=1)
    """Discount for each token, in `gae` and `reinforce++`."""
    lam: float = bounded(0.95, at_least=0, at_most=1)
    """GAE's lambda."""
    whiten: bool = True
    """In `gae`: give the step's advantages mean 0 and deviation 1."""
    scale_by_std: bool = True
    """In `grpo`: divide by the deviation of the prompt's rewards."""
    kl_coef: float = bounded(0.02, at_least=0)
    """Weight of the KL penalty. 0 starts no reference."""
    kl_target: float | None = bounded(None, above=0)
    """Adapt the weight to hold the KL of a response near this. Null: keep it fixed."""
    kl_horizon: int = bounded(10_000, at_least=1)
    """Samples over which the adaptive weight changes by about a fifth, at most."""
    kl_budget: float | None = bounded(None, above=0)
    """End the run after the first step whose KL is above this."""
    epochs: int = bounded(1, at_least=1)
    """Passes over each step's samples."""
    minibatches: int = bounded(1, at_least=1)
    """Optimizer steps in each pass."""
    loss_average: Literal["token", "sequence"] = "token"
    """Whether every token of a minibatch counts the same, or every response."""
    critic_warmup_steps: int = bounded(0, at_least=0)
    """First steps, in which only the critic learns."""
    unfinished_penalty: float = bounded(0.0, at_least=0)
    """Taken from the reward of a response that reached `rollout.max_new_tokens`."""
    drop_ties: bool = False
    """Dynamic sampling: replace the groups whose rewards are all equal, before length penalties."""
    max_tie_rounds: int = bounded(10, at_least=1)
    """With `drop_ties`: a step looks at up to this many times `data.prompts_per_step` groups."""
    max_staleness: int = bounded(0, at_least=0)
    """Steps that sampling and scoring may run ahead of training. 0: on-policy."""
    max_logprob_gap: float | None = bounded(None, above=0)
    """A `rollout/logprob_gap` up to this passes, whatever its cause. Null: 0.001, or
    0.5 for a quantized engine."""
    on_logprob_gap: Literal["fail", "warn"] = "fail"
    """What a larger gap does, if neither rounding nor staleness explains it."""

    @property
    def needs_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def kl_is_reward(self) -> bool:
        return self.kl_coef > 0 and self.kl_estimator == "k1"

    @property
    def compares_samples(self) -> bool:
        return self.advantage in ("grpo", "rloo")

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.critic_warmup_steps and not self.needs_critic:
            yield f"critic_warmup_steps: {self.advantage} has no critic to warm up"
        if self.gamma != 1 and self.compares_samples:
            yield f"gamma: {self.advantage} scores whole responses, so it cannot discount"
        if not self.scale_by_std and self.advantage != "grpo":
            yield f"scale_by_std: it belongs to grpo, and {self.advantage} would ignore it"
        if not self.whiten and self.advantage != "gae":
            yield f"whiten: it belongs to gae, and {self.advantage} would ignore it"
        for key in ("kl_target", "kl_budget"):
            if getattr(self, key) and not self.kl_coef:
                yield f"{key}: with kl_coef=0 no reference starts, so there is no KL to follow"
