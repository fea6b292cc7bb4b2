"""The policy of `parley eval`: it holds the weights for the engines, and computes nothing."""

from contextlib import nullcontext

import torch

from actors.bridge import Vocabulary
from actors.config import PolicyConfig, RolloutConfig
from actors.errors import InputError
from actors.models.loading import load_language_model
from actors.models.placement import resolve_dtype
from actors.storage import Location
from actors.training.shards import WEIGHTS, Part
from actors.weight_sync.sender import WeightSender


class FrozenPolicy:
    """The weights stay in host memory, and pass through the device a bucket at a time."""

    def __init__(
        self, config: PolicyConfig, rollout: RolloutConfig, trained: Location | None
    ) -> None:
        """`trained` is the policy's folder in a checkpoint."""
        size, dtype = Vocabulary.load("policy", config).size, resolve_dtype(config.dtype)
        model = load_language_model("policy", config, vocab_size=size, dtype=dtype)
        if trained:
            weights = Part(trained, WEIGHTS, model.current_name)
            wanted = {name: p for name, p in model.named_parameters() if p.requires_grad}
            if odd := weights.mismatches({name: p.shape for name, p in wanted.items()}):
                raise InputError(
                    f"policy: {trained} has no {odd[0]} that fits. If a run has removed that "
                    "checkpoint just now, try again, or raise its checkpoint.keep."
                )
            weights.assign(wanted)
        self.sender = WeightSender(model, lambda _: nullcontext(), dtype, rollout)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def sleep(self) -> None:
        self.empty_cache()
