"""Changes to a loaded model that leave its function as it is in evaluation."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path")


def _noise_settings(config: Any) -> Iterator[tuple[Any, str]]:
    for key, value in vars(config).items():
        if isinstance(value, float) and _NOISE.search(key):
            yield config, key
        elif key in config.sub_configs and value is not None:
            yield from _noise_settings(value)


def silence_config(config: Any) -> None:
    """Zero every kind of dropout. Evaluation mode would also switch gradient checkpointing off."""
    for owner, key in list(_noise_settings(config)):
        setattr(owner, key, 0.0)


def restore_config(config: Any, original: Any) -> None:
    """Undo `silence_config`."""
    pairs = zip(list(_noise_settings(config)), _noise_settings(original), strict=True)
    for (owner, _), (original_owner, key) in pairs:
        setattr(owner, key, getattr(original_owner, key))


def tune_modules(pretrained: nn.Module) -> None:
    """Zero the dropout that no setting governs, and fuse activations that are written in Python."""
    from transformers import activations

    tanh_gelus = (
        activations.NewGELUActivation,
        activations.FastGELUActivation,
        activations.AccurateGELUActivation,
    )
    for parent in list(pretrained.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Dropout):
                child.p = 0.0
            elif isinstance(child, tanh_gelus):
                setattr(parent, name, nn.GELU(approximate="tanh"))
