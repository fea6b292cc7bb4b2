"""How far rounding alone moves a model's log-probs. That depends on the model, and on the text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from actors.models.modules import LanguageModel
from actors.models.placement import default_device


@contextmanager
def rounded_otherwise(model: LanguageModel, dtype: torch.dtype) -> Iterator[None]:
    """Move every layer's output at random, by up to as much as rounding it to `dtype` can.

    The model then differs from itself as it would from the same weights under other kernels.
    """
    device = default_device()
    if dtype == torch.float32 and device.type == "cuda":
        dtype = torch.float16  # As precise as TF32, in which some GPU kernels multiply.
    generator = torch.Generator(device).manual_seed(0)

    def dither(output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        error = torch.rand(output.shape, generator=generator, device=device).sub_(0.5)
        return output.float().addcmul(output, error, value=torch.finfo(dtype).eps).to(output.dtype)

    head, squash = model.token_head, model.token_head.squash
    with ExitStack() as undo:
        for module in model.backbone.modules():
            undo.enter_context(module.register_forward_hook(lambda _, __, output: dither(output)))
        undo.callback(setattr, head, "squash", squash)
        head.squash = lambda logits: squash(dither(logits))  # type: ignore[assignment]
        yield
