"""From the tensors that transformers holds to those of a checkpoint, which is what vLLM reads.

transformers renames weights as it loads them, and fuses, splits or transposes some, such as
experts. Weights travel in that form, which is the one that adapters fit, and the engine undoes it.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers.core_model_loading import (  # They have no public names.
    PrefixChange,
    Transpose,
    revert_weight_conversion,
)

_BLOCK = re.compile(r".*?\.\d+\.[^.]+|.*")


def block_of(name: str) -> str:
    """Such as `model.layers.3.mlp`. Tensors that a checkpoint stores as one lie in one block."""
    return str(_BLOCK.findall(name)[0])


def describe(pretrained: Any) -> str | None:
    """What `as_saved` needs of a model. None for one with code of its own: that is not renamed."""
    kind = type(pretrained)
    if not kind.__module__.startswith("transformers.models."):
        return None
    return json.dumps([kind.__name__, pretrained.config.to_diff_dict()])


def as_saved(
    tensors: Iterable[tuple[str, torch.Tensor]], architecture: str | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Holds one block at a time, so `tensors` must come in the model's order."""
    if architecture is None:
        yield from tensors
        return
    yield from as_saved_by(_skeleton(architecture), tensors)


def as_saved_by(
    pretrained: Any, tensors: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The same, in the form that this model was loaded from."""
    for _, block in itertools.groupby(tensors, lambda named: block_of(named[0])):
        yield from revert_weight_conversion(pretrained, dict(block)).items()


def forget_quantization(pretrained: Any) -> None:
    """Have a model that was dequantized as it loaded saved as a plain one."""
    pretrained._weight_conversions = None
    vars(pretrained.config.get_text_config()).pop("quantization_config", None)


def transpose_as_published(pretrained: Any) -> None:
    """transformers reads some experts either way round, and saves them as vLLM cannot read them."""
    for conversion in getattr(pretrained, "_weight_conversions", None) or ():
        for operation in getattr(conversion, "operations", ()):
            if isinstance(operation, Transpose):
                operation.check_dims = False


@functools.cache
def _skeleton(architecture: str) -> Any:
    """The model without weights. Not by AutoConfig, whose classes vLLM replaces with its own."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    name, settings = json.loads(architecture)
    kind = getattr(transformers, name)
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(settings))
    # As transformers chooses them for a new model, but once, and not for every block.
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    model._weight_conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
    transpose_as_published(model)
    return model
