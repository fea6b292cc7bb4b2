"""A step's samples with all that the roles said of them, turned into training examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from actors.bridge import Floats, Transcript
from actors.types.batches import CriticExample, PolicyExample, ReferenceLogprobs, Sample, Values
from orchestrator.algorithm.episodes import Episode, whitened
from orchestrator.algorithm.kl import token_rewards
from orchestrator.config.algorithm import AlgorithmConfig


@dataclass(frozen=True, slots=True)
class Experience:
    """One sample that no role dropped."""

    sample: Sample
    prompt: int
    reward: float
    values: Floats | None
    reference: ReferenceLogprobs | None
    old_logprobs: Floats | None = None
    """From a pass of the trainer's own, in the steps that need one."""

    def log_ratios(self, logprobs: Floats) -> Floats:
        """[actions] Of the policy, with these log-probs, to the reference."""
        if self.reference is None:
            return np.zeros_like(logprobs)
        assert self.reference.spans is not None
        assert self.reference.logprobs is not None
        return self.reference.spans.log_ratios(logprobs, self.reference.logprobs)

    @property
    def logprobs(self) -> Floats:
        return self.sample.logprobs if self.old_logprobs is None else self.old_logprobs


class Batch(list[Experience]):
    @classmethod
    def of(
        cls,
        samples: Sequence[Sample],
        prompts: Sequence[int],
        rewards: Sequence[float | None],
        values: Sequence[Values] | None,
        reference: Sequence[ReferenceLogprobs] | None,
    ) -> Self:
        absent = [None] * len(samples)
        columns = zip(samples, prompts, rewards, values or absent, reference or absent, strict=True)
        return cls(
            Experience(sample, prompt, reward, valued.values if valued else None, anchor)
            for sample, prompt, reward, valued, anchor in columns
            if reward is not None
            and (valued is None or valued.values is not None)
            and (anchor is None or anchor.logprobs is not None)
        )

    @property
    def samples(self) -> list[Sample]:
        return [each.sample for each in self]

    @property
    def transcripts(self) -> list[Transcript]:
        return [each.sample.transcript for each in self]

    @property
    def lengths(self) -> list[int]:
        return [len(each.sample.logprobs) for each in self]

    @property
    def old_logprobs(self) -> list[Floats]:
        """Empty in a step without a pass for them."""
        return [each.old_logprobs for each in self if each.old_logprobs is not None]

    def with_old_logprobs(self, logprobs: Sequence[Floats]) -> Self:
        pairs = zip(self, logprobs, strict=True)
        return type(self)(replace(each, old_logprobs=old) for each, old in pairs)

    def episodes(self, kl_coef: float, config: AlgorithmConfig) -> list[Episode]:
        coefficient = kl_coef if config.kl_is_reward else 0.0
        return [
            Episode(
                token_rewards(each.reward, each.log_ratios(each.logprobs), coefficient),
                each.values,
                each.prompt,
            )
            for each in self
        ]

    def for_policy(
        self, advantages: Sequence[Floats], config: AlgorithmConfig, exact: bool
    ) -> list[PolicyExample]:
        """Unless the sampler is `exact`ly the policy, importance weights correct for it."""
        if config.needs_critic and config.whiten:
            advantages = whitened(advantages)
        as_loss = not config.kl_is_reward
        return [
            PolicyExample(
                each.sample.transcript,
                advantage,
                old_logprobs=each.old_logprobs,
                sampler_logprobs=None if exact else each.sample.logprobs,
                reference_logprobs=each.reference.logprobs if as_loss and each.reference else None,
            )
            for each, advantage in zip(self, advantages, strict=True)
        ]

    def for_critic(self, advantages: Sequence[Floats]) -> list[CriticExample]:
        return [
            CriticExample(each.sample.transcript, each.values, each.values + advantage)
            for each, advantage in zip(self, advantages, strict=True)
            if each.values is not None
        ]

    def kl(self, logprobs: Sequence[Floats]) -> float:
        """The mean over samples of the summed log-ratio."""
        pairs = zip(self, logprobs, strict=True)
        return float(np.mean([each.log_ratios(own).sum() for each, own in pairs]))
