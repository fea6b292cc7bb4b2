"""PPO's clipped surrogate (Schulman et al., 2017), with DAPO's upper range and a dual clip."""

from actors.training.loss_input import LossInput, LossOutput

AVERAGE = "token"


def loss(
    response: LossInput,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
) -> LossOutput:
    ratio, advantages = response.ratio, response.advantages
    plain = -advantages * ratio
    terms = plain.maximum(-advantages * ratio.clamp(1 - clip, 1 + (clip_high or clip)))
    if dual_clip is not None:
        terms = terms.minimum(-advantages * dual_clip).where(advantages < 0, terms)
    return terms, {"clip_fraction": terms != plain}
