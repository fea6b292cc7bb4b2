"""Learning-rate schedules. They are functions of the step, so there is no state to save."""

import math

from actors.config import TrainerConfig


def lr_scale(config: TrainerConfig, step: int, steps: int) -> float:
    """The share of the peak rate at `step`, from 1. The last step of a decay is not wasted."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    if config.schedule == "constant":
        return 1.0
    span = max((config.decay_steps or steps) - config.warmup_steps, 1)
    progress = min((step - 1 - config.warmup_steps) / span, 1)
    return 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
