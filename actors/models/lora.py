"""Low-rank adapters: adding them, merging saved ones, and naming them for the weight sync."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from actors.config import LoraConfig
from actors.errors import InputError
from actors.models.backbone import is_linear, text_model
from actors.models.deferred import is_deferred, whenever_read

_NAME = "default"


class _Wrapper(Protocol):
    pretrained: Any


@dataclass(frozen=True, eq=False)
class Adapter:
    """The target's effective weight is `weight + scale * b @ a`."""

    target: str
    """A key of `plain_tensors`."""
    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""
    scale: float
    transposed: bool
    """The target is stored as [inputs, outputs], so `b @ a` must be transposed."""

    def merged(self, weight: Tensor) -> Tensor:
        """In the weight's precision, which in bf16 loses any change under 0.2% to 0.4% of it."""
        change = self.b.float() @ self.a.float() * self.scale
        return (weight + (change.T if self.transposed else change)).to(weight.dtype)


def plain_tensors(model: _Wrapper) -> dict[str, Tensor]:
    """The weights and persistent buffers that text passes through, tied ones once.

    They have the names that the model would give them without adapters. Reads no values.
    """
    pretrained = model.pretrained
    parts = (text_model(pretrained), pretrained.get_output_embeddings())
    waiting = {tensor for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    tensors = {}
    for name, tensor in pretrained.state_dict(keep_vars=True).items():
        if tensor in waiting and ".lora_" not in name:
            waiting.remove(tensor)
            tensors[name.replace(".base_layer.", ".")] = tensor
    return tensors


def adapters(model: _Wrapper) -> list[Adapter]:
    """Every adapter, by the name of the weight that it changes. Reads no values."""
    names = {id(parameter): name for name, parameter in plain_tensors(model).items()}
    return [
        Adapter(
            names[id(layer.base_layer.weight)],
            layer.lora_A[_NAME].weight,
            layer.lora_B[_NAME].weight,
            layer.scaling[_NAME],
            layer.fan_in_fan_out,
        )
        for layer in layers(model.pretrained).values()
    ]


def factors(adapters: Iterable[Adapter]) -> dict[str, Tensor]:
    """Their tensors, by the names under which they travel."""
    return {
        f"{adapter.target}/{name}": factor
        for adapter in adapters
        for name, factor in (("a", adapter.a), ("b", adapter.b))
    }


def layers(pretrained: Any) -> dict[str, Any]:
    return {name: layer for name, layer in pretrained.named_modules() if hasattr(layer, "lora_A")}


def attach(role: str, pretrained: Any, config: LoraConfig, whole: list[nn.Parameter]) -> None:
    """Add adapters in place, and freeze everything but them and the `whole` parameters."""
    import peft

    inside = set(text_model(pretrained).modules())
    trained = {id(parameter) for parameter in whole}
    linear = [
        name
        for name, layer in pretrained.named_modules()
        if layer in inside and is_linear(layer) and id(layer.weight) not in trained
        if _takes_adapter(pretrained, name)
    ]
    targets = set()
    for target in config.targets:
        found = [
            name for name in linear if target == "all-linear" or f".{name}".endswith(f".{target}")
        ]
        if not found:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise InputError(
                f"{role}.lora.targets: the backbone has no linear layer {target!r}. "
                f"Use all-linear, or some of: {choices}"
            )
        targets.update(found)
    settings = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha or 2 * config.rank, target_modules=sorted(targets)
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft finds the right value itself.
        peft.inject_adapter_in_model(settings, pretrained, _NAME)
    for parameter in whole:
        parameter.requires_grad_(True)


def _takes_adapter(pretrained: Any, name: str) -> bool:
    """Mamba's kernels read the weight of its output projection, and would pass an adapter by."""
    import peft
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), pretrained, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


@contextmanager
def muted(pretrained: Any) -> Iterator[None]:
    """Scale the adapters to zero. Skipping them would break the order that ZeRO-3 traced."""
    scales = [(layer, layer.scaling[_NAME]) for layer in layers(pretrained).values()]
    for layer, _ in scales:
        layer.scaling[_NAME] = 0.0
    try:
        yield
    finally:
        for layer, scale in scales:
            layer.scaling[_NAME] = scale


def is_plain(adapter: str, keys: Iterable[str]) -> bool:
    """Whether a saved adapter only adds `b @ a` to layers, so each can be merged as it is read."""
    import peft

    settings = peft.PeftConfig.from_pretrained(adapter)
    return (
        isinstance(settings, peft.LoraConfig)
        and settings.init_lora_weights in (True, False, "gaussian")  # PiSSA changes the base.
        and not settings.target_parameters
        and all(re.search(r"\.lora_[AB]\.weight$", k) for k in keys if re.search(r"\.\d+\.", k))
    )


def merge_saved(role: str, pretrained: Any, adapter: str) -> Any:
    """The model with a saved adapter applied."""
    import peft

    settings = peft.PeftConfig.from_pretrained(adapter)
    settings.task_type = None  # The same adapter may serve under another head than it trained with.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(
                pretrained, adapter, config=settings, torch_device="cpu"
            )
    except (UserWarning, RuntimeError, ValueError) as error:
        raise InputError(
            f"{role}: the adapter {adapter!r} does not fit its base: {str(error)[:300]} "
            "Check base_model_name_or_path in its adapter_config.json"
        ) from None
    if getattr(pretrained, "is_quantized", False):
        return adapted.get_base_model()  # Merged, a small update would be lost in the rounding.
    for layer in layers(pretrained).values():
        if is_deferred(weight := layer.get_base_layer().weight):
            whenever_read(weight, partial(_merge_anew, layer, layer.merge))
            layer.merge = lambda **_: None
    merged = adapted.merge_and_unload().requires_grad_(True)
    vars(merged).pop("peft_config", None)
    output = merged.get_output_embeddings()
    if output is not None and output.weight is not merged.get_input_embeddings().weight:
        merged.config.tie_word_embeddings = False
    return merged


def _merge_anew(layer: Any, merge: Callable[[], None]) -> None:
    layer.merged_adapters.clear()
    merge()
