"""GSPO (Zheng et al., 2025): PPO's clip, on one ratio for the whole response."""

from dataclasses import replace

from actors.training.loss_input import LossInput, LossOutput
from actors.training.policy_losses import ppo

AVERAGE = "sequence"


def loss(
    response: LossInput, clip: float | None = None, clip_high: float | None = None
) -> LossOutput:
    """The ratio is the geometric mean of the actions', and stays far closer to 1 than they do."""
    logprobs = response.logprobs
    log_ratio = (logprobs.detach() - response.old_logprobs).mean()
    # Every action gets that ratio and keeps its own gradient. Where advantages and weights are
    # equal, that is the response's gradient. Where they differ, each action earns its own.
    shared = replace(response, logprobs=logprobs - logprobs.detach(), old_logprobs=-log_ratio)
    return ppo.loss(shared, clip or 3e-4, clip_high or clip or 4e-4)
