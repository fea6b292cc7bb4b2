"""Parameters whose numbers stay in their files until they are wanted, one at a time.

Such a parameter has its shape and dtype, and takes the memory of one number. So a model of any
size can be built and given adapters, and then be sharded or exported without ever being whole.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import core_model_loading as conversion  # It has no public way to load a part.

from actors.models.naming import block_of
from actors.progress import report_progress

_LAYER = re.compile(r".*?\.\d+(?=\.)")
_READ = "_parley_read"


def defer(parameter: Tensor, read: Callable[[], Tensor]) -> None:
    """Drop its numbers. NaN stands for them, so that no use of them goes unnoticed."""
    parameter.data = _stand_in(parameter.shape, parameter.dtype)
    setattr(parameter, _READ, read)


def is_deferred(tensor: Tensor) -> bool:
    return hasattr(tensor, _READ)


def value_of(tensor: Tensor) -> Tensor:
    """Its numbers, deferred or not. It does not keep what had to be read."""
    value: Tensor = getattr(tensor, _READ, tensor.detach)()
    return value.to(tensor.dtype)


def settle(parameter: Tensor, device: torch.device, read: bool = True) -> None:
    """Make it an ordinary parameter on `device`. Without `read` it is left for others to fill."""
    value = value_of(parameter) if read else torch.empty_like(parameter, device=device)
    vars(parameter).pop(_READ, None)
    parameter.data = value.to(device).contiguous()
    report_progress()


def cast(parameter: Tensor, dtype: torch.dtype) -> None:
    deferred = is_deferred(parameter)
    parameter.data = _stand_in(parameter.shape, dtype) if deferred else parameter.data.to(dtype)


def whenever_read(parameter: Tensor, change: Callable[[], None]) -> None:
    """Put off a `change` that works in place on a deferred parameter."""
    unchanged = getattr(parameter, _READ)

    def read() -> Tensor:
        parameter.data = unchanged().to(parameter.dtype)
        change()
        changed: Tensor = parameter.data
        defer(parameter, read)
        return changed

    defer(parameter, read)


@contextmanager
def deferring_layers() -> Iterator[None]:
    """Have `from_pretrained` defer the parameters of numbered layers, if it reads safetensors.

    The rest is read as always. That includes the embeddings and heads, which loading may change.
    """
    load = PreTrainedModel._load_pretrained_model

    def load_the_rest(model: Any, state: Any, files: Any, settings: Any, **options: Any) -> Any:
        if state is not None or not files[0].endswith(".safetensors"):
            return load(model, state, files, settings, **options)
        layers = _Layers(model, files, settings)
        report = load(model, None, files, replace(settings, device_map=_devices(model)), **options)
        for name, parameter in list(model.named_parameters()):
            if parameter.is_meta and getattr(parameter, "_is_hf_initialized", False):
                unread = nn.Parameter(_stand_in(parameter.shape, parameter.dtype))
                vars(unread).update(vars(parameter))
                defer(unread, partial(layers.read, name))
                owner, _, key = name.rpartition(".")
                setattr(model.get_submodule(owner), key, unread)
        return report

    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load_the_rest)):
        yield


def _stand_in(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)


def _devices(model: Any) -> dict[str, str]:
    """On the meta device transformers checks names and shapes, and reads no numbers."""
    layers = {found[0] for name, _ in model.named_parameters() if (found := _LAYER.match(name))}
    tied = model.all_tied_weights_keys  # It ties two weights only after comparing them.
    at_once = ["", *dict(model.named_buffers()), *tied, *tied.values()]
    return dict.fromkeys(layers, "meta") | dict.fromkeys(at_once, "cpu")


class _Layers:
    """Reads a block of a layer at a time, renamed, fused and dequantized as transformers does."""

    def __init__(self, model: Any, files: list[str], settings: Any) -> None:
        """`model` is still on the meta device."""
        self._skeleton, self._settings = copy.deepcopy(model), settings
        self._waiting: dict[str, Tensor] = {}
        self._sources: defaultdict[str, defaultdict[str, list[str]]]
        self._sources = defaultdict(lambda: defaultdict(list))
        """For each block of the model, its keys in each file."""
        expected, transforms = model.state_dict(), copy.deepcopy(settings.weight_mapping)
        rename = partial(
            conversion.rename_source_key,
            weight_renamings=[t for t in transforms if isinstance(t, conversion.WeightRenaming)],
            weight_converters=[t for t in transforms if isinstance(t, conversion.WeightConverter)],
            base_model_prefix=model.base_model_prefix,
            meta_state_dict=expected,
        )
        for path in files:
            with safe_open(path, "pt") as file:
                for key in sorted(file.keys(), key=conversion.dot_natural_key):
                    name, _ = rename(key)
                    self._sources[block_of(name if name in expected else key)][path].append(key)

    def read(self, name: str) -> Tensor:
        if name not in self._waiting:
            self._waiting = {}
            self._waiting = self._block(block_of(name))
        return self._waiting.pop(name)

    def _block(self, block: str) -> dict[str, Tensor]:
        with ExitStack() as opened:
            saved: dict[str, Any] = {}
            for path, keys in self._sources[block].items():
                # Opened anew, because the pages of a file stay in memory while it is mapped.
                file: Any = opened.enter_context(safe_open(path, "pt"))
                saved |= {key: file.get_slice(key) for key in keys}
            conversion.convert_and_load_state_dict_in_model(self._skeleton, saved, self._settings)
        found = {name: p.data for name, p in self._skeleton.named_parameters() if not p.is_meta}
        self._skeleton.to("meta")
        return found
