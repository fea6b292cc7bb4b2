"""Finding the part of a model that reads text: a multimodal wrapper holds other towers too."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def text_model(pretrained: Any) -> Any:
    """The module that turns token ids into last hidden states.

    That is the innermost model around the token embedding. `base_model` and `get_decoder` go by
    attribute names, and in some families give the whole wrapper, or a model with its output layer.
    """
    if pretrained.config.is_encoder_decoder:
        return pretrained.base_model
    embedding = pretrained.get_input_embeddings()
    around = [
        module
        for module in pretrained.modules()
        if isinstance(module, PreTrainedModel) and embedding in module.modules()
    ]
    return around[-1]


def is_linear(layer: nn.Module) -> bool:
    """Some routers inherit from `nn.Linear`, but return their choice of experts."""
    if type(layer) in (nn.Linear, Conv1D):
        return True
    return isinstance(layer, nn.Linear) and isinstance(
        layer(layer.weight.new_zeros(1, layer.in_features)), Tensor
    )
