"""All that the policy minimises: the chosen loss, a KL term, importance weights and entropy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.config import LossConfig
from actors.models.ragged import flat, spread
from actors.training import losses
from actors.training.loss_input import LossInput, PolicyLoss
from actors.types.batches import Weighted
from actors.types.trajectory import Trajectory


def objective(
    loss: PolicyLoss,
    config: LossConfig,
    batch: Sequence[Weighted[Trajectory]],
    output: tuple[Tensor, Tensor],
    kl_coef: float,
    exact: bool,
) -> dict[str, Tensor]:
    """One micro-batch's weighted sums: its "loss", and the metrics.

    Unless the sampler was `exact`ly this policy, importance weights correct for it.
    """
    logprobs, entropy = output
    examples = [item.example for item in batch]
    sampler = flat((each.logprobs for each in examples), logprobs)
    old, reference = logprobs.detach(), None
    if examples[0].old_logprobs is not None:
        old = flat((each.old_logprobs for each in examples), logprobs)
    if examples[0].reference:  # Its log-ratio to certainty is its log-prob, action by action.
        reference = -flat((t.log_ratios(np.zeros_like(t.logprobs)) for t in examples), logprobs)

    terms, metrics = _by_response(
        loss,
        examples,
        logprobs=logprobs,
        entropy=entropy,
        old_logprobs=old,
        sampler_logprobs=sampler,
        reference_logprobs=reference,
        advantages=flat((each.advantages for each in examples), logprobs),
    )
    if reference is not None and config.kl_estimator != "k1":  # k1 is in the advantages already.
        terms = terms + kl_coef * losses.kl_loss(logprobs, reference, config.kl_estimator)
    if not exact and config.importance_band:
        importance = losses.banded_weights(old, sampler, *config.importance_band)
        terms, metrics["masked_fraction"] = terms * importance, importance == 0
    elif not exact:
        terms = terms * losses.importance_weights(old, sampler, config.max_importance_weight)
    if config.entropy_coef:
        terms = terms - config.entropy_coef * entropy

    weights = spread([item.weight for item in batch], _lengths(examples), logprobs)
    found = {"loss": terms, "entropy": entropy, **metrics}
    return {name: (weights * each).sum() for name, each in found.items()}


def _by_response(
    loss: PolicyLoss, examples: Sequence[Trajectory], **tensors: Tensor | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Flat tensors in and out. A metric is zero for a response that does not report it."""
    lengths = _lengths(examples)
    parts: dict[str, Any] = {
        name: [None] * len(lengths) if whole is None else whole.split(lengths)
        for name, whole in tensors.items()
    }
    outputs = []
    for index, each in enumerate(examples):
        own = {name: part[index] for name, part in parts.items()}
        outputs.append(loss(LossInput(**own, reward=each.reward, row=each.transcript.row)))
    metrics = {
        name: torch.cat([m[name] if name in m else torch.zeros_like(t) for t, m in outputs])
        for name in dict.fromkeys(name for _, reported in outputs for name in reported)
    }
    return torch.cat([terms for terms, _ in outputs]), metrics


def _lengths(examples: Sequence[Trajectory]) -> list[int]:
    return [len(each.advantages) for each in examples]
