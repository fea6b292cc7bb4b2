"""Loss terms, one for each token or pair. The choices of `loss` are in `policy_losses`."""

import torch
from torch import Tensor

from actors.training.loss_input import ratio_of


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
    return ratio_of(-log_ratio) - 1 + log_ratio


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """[tokens] Corrects for a sampler that is not quite the policy being updated."""
    return ratio_of(old_logprobs - sampler_logprobs).clamp(max=cap)


def banded_weights(
    old_logprobs: Tensor, sampler_logprobs: Tensor, low: float, high: float
) -> Tensor:
    """[tokens] IcePop's importance weights: zero where the two disagree by more than the band."""
    ratio = ratio_of(old_logprobs - sampler_logprobs)
    return ratio * ((low <= ratio) & (ratio <= high))


def preference_loss(chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
    """[pairs] The Bradley-Terry negative log-likelihood."""
    return -torch.nn.functional.logsigmoid(chosen - rejected - margins)
