"""CISPO (MiniMax, 2025): the ratio is a clipped weight, so no action loses its gradient."""

from actors.training.loss_input import LossInput, LossOutput

AVERAGE = "token"


def loss(response: LossInput, clip: float = 1.0, clip_high: float = 4.0) -> LossOutput:
    """By default the weight has no floor, and a cap of 5."""
    ratio = response.ratio.detach()
    weight = ratio.clamp(1 - clip, 1 + clip_high)
    return -weight * response.advantages * response.logprobs, {"clip_fraction": weight != ratio}
