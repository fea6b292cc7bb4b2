"""Settings of the `algorithm` section."""

import difflib
import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from actors.config import CLIPS, LossConfig
from actors.settings import REQUIRED, Section, bounded, local_file
from actors.training.policy_losses import BUILT_IN

ESTIMATORS = ("gae", "grpo", "rloo", "reinforce++")


@dataclass(kw_only=True)
class OverlongPenalty(Section):
    """DAPO's soft penalty on the length of a response. Evaluation leaves it out."""

    buffer: int = bounded(REQUIRED, at_least=1)
    """The last tokens before `rollout.max_new_tokens`, over which the penalty rises from zero."""
    weight: float = bounded(1.0, above=0)
    """The penalty at that limit."""


@dataclass(kw_only=True)
class AlgorithmConfig(LossConfig):
    """How samples become updates."""

    advantage: str = local_file("gae")
    """The advantage estimator: `gae`, which starts a critic, `grpo`, `rloo`, `reinforce++`, or
    your own as `file.py:name`."""
    advantage_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for an estimator of your own."""
    use_critic: bool = False
    """For an estimator of your own: start a critic, and pass it the values."""
    gamma: float = bounded(1.0, at_least=0, at_most=1)
    """Discount for each token, in `gae` and `reinforce++`."""
    lam: float = bounded(0.95, at_least=0, at_most=1)
    """GAE's lambda."""
    critic_lam: float | None = bounded(None, at_least=0, at_most=1)
    """The lambda of the critic's targets. 1 makes them the returns, as in VAPO. Null: `lam`."""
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
    epochs: int = bounded(1, at_least=1, at_most=1000)
    """Passes over each step's samples."""
    minibatches: int = bounded(1, at_least=1)
    """Optimizer steps in each pass."""
    loss_average: Literal["token", "sequence", "constant"] | None = None
    """Divide by a minibatch's tokens, by each response's own, or, as in Dr. GRPO, by
    `rollout.max_new_tokens` for each response. Null: `sequence` in `gspo`, and else `token`."""
    critic_warmup_steps: int = bounded(0, at_least=0)
    """First steps, in which only the critic learns."""
    unfinished_penalty: float = bounded(0.0, at_least=0)
    """Taken from the reward of a response that reached `rollout.max_new_tokens`."""
    overlong_penalty: OverlongPenalty | None = None
    """Taken from the reward of a response that comes near that limit."""
    drop_ties: bool = False
    """Dynamic sampling: replace the groups whose rewards are all equal, before length penalties."""
    max_tie_rounds: int = bounded(10, at_least=1)
    """With `drop_ties`: a step looks at up to this many times `data.prompts_per_step` groups."""
    max_staleness: int = bounded(0, at_least=0, at_most=1000)
    """Steps that sampling and scoring may run ahead of training. 0: on-policy."""
    max_logprob_gap: float | None = bounded(None, above=0)
    """A `rollout/logprob_gap` up to this passes, whatever its cause. Null: 0.001, or
    0.5 for a quantized engine."""
    on_logprob_gap: Literal["fail", "warn"] = "fail"
    """What a larger gap does, if neither rounding nor staleness explains it."""

    @property
    def needs_critic(self) -> bool:
        return self.advantage == "gae" or self.use_critic

    @property
    def has_own_advantage(self) -> bool:
        return ":" in self.advantage

    @property
    def average(self) -> str:
        """What `loss_average` comes to."""
        return self.loss_average or ("token" if self.has_own_loss else BUILT_IN[self.loss].AVERAGE)

    @property
    def kl_is_reward(self) -> bool:
        return self.kl_coef > 0 and self.kl_estimator == "k1"

    @property
    def compares_samples(self) -> bool:
        return self.advantage in ("grpo", "rloo")

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self._loss_problems()
        if self.has_own_advantage or self.advantage in ESTIMATORS:
            yield from self._advantage_problems()
        else:
            yield f"advantage: {_unknown(self.advantage, ESTIMATORS)}"
        for key in ("kl_target", "kl_budget"):
            if getattr(self, key) and not self.kl_coef:
                yield f"{key}: with kl_coef=0 no reference starts, so there is no KL to follow"

    def _loss_problems(self) -> Iterator[str]:
        if self.has_own_loss:
            return  # The preflight calls it with its arguments.
        if self.loss not in BUILT_IN:
            yield f"loss: {_unknown(self.loss, BUILT_IN)}"
            return
        _, *taken = inspect.signature(BUILT_IN[self.loss].loss).parameters
        for name in self.loss_arguments:
            if name not in taken:
                key = name if name in CLIPS else f"loss_args.{name}"
                yield f"{key}: {self.loss} would ignore it. It takes {', '.join(taken)}"

    def _advantage_problems(self) -> Iterator[str]:
        name = "your estimator" if self.has_own_advantage else self.advantage
        if self.critic_warmup_steps and not self.needs_critic:
            yield f"critic_warmup_steps: {name} has no critic to warm up"
        if self.critic_lam is not None and not self.needs_critic:
            yield f"critic_lam: {name} has no critic, and so no targets for one"
        if self.gamma != 1 and self.compares_samples:
            yield f"gamma: {name} scores whole responses, so it cannot discount"
        if not self.scale_by_std and self.advantage != "grpo":
            yield f"scale_by_std: it belongs to grpo, and {name} would ignore it"
        if not self.whiten and self.advantage != "gae":
            yield f"whiten: it belongs to gae, and {name} would ignore it"
        if not self.has_own_advantage:
            for key in ("use_critic", "advantage_args"):
                if getattr(self, key):
                    yield f"{key}: it belongs to an estimator of your own, and not to {name}"
            return
        if self.gamma != 1 and not self.use_critic:
            yield "gamma: your estimator is not given it. Pass it in advantage_args"
        if self.lam != AlgorithmConfig.lam:
            yield "lam: your estimator is not given it. Use advantage_args, or critic_lam"


def _unknown(given: str, choices: Collection[str]) -> str:
    near = difflib.get_close_matches(given.lower(), choices, 1)
    advice = f". Did you mean {near[0]}?" if near else ""
    return f"needs one of {', '.join(choices)} or file.py:name, not {given!r}{advice}"
