"""Loss terms, one for each token or pair. The trainer weights and sums them."""

import torch
from torch import Tensor

from actors.config import LossConfig

# exp() of more than this is no longer a useful ratio, and soon overflows.
_MAX_LOG_RATIO = 20.0


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: LossConfig
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, and where a clip took effect. All are [tokens]."""
    ratio = _ratio(logprobs - old_logprobs)
    plain = -advantages * ratio
    high = config.clip if config.clip_high is None else config.clip_high
    loss = torch.maximum(plain, -advantages * ratio.clamp(1 - config.clip, 1 + high))
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, loss.minimum(-advantages * config.dual_clip), loss)
    return loss, loss != plain


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None
) -> tuple[Tensor, Tensor]:
    """Half the clipped squared error, and where the clip took effect. All are [tokens]."""
    plain = loss = (values - returns).square()
    if clip is not None:
        clipped = values.clamp(old_values - clip, old_values + clip)
        loss = torch.maximum(plain, (clipped - returns).square())
    return loss / 2, loss != plain


def kl_loss(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    """[tokens] On fresh samples, k2 has the gradient of KL(policy, reference), and k3 that of
    KL(reference, policy): between next-token distributions, with the prefixes held fixed.
    """
    log_ratio = logprobs - reference_logprobs
    if estimator == "k2":
        return log_ratio.square() / 2
    return _ratio(-log_ratio) - 1 + log_ratio


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """[tokens] Corrects for a sampler that is not quite the policy being updated."""
    return _ratio(old_logprobs - sampler_logprobs).clamp(max=cap)


def preference_loss(chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
    """[pairs] The Bradley-Terry negative log-likelihood."""
    return -torch.nn.functional.logsigmoid(chosen - rejected - margins)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
