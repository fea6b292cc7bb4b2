"""Replacing every weight of a vLLM model, with proof that none was left as it was.

vLLM's own reload hands a model's loader tensors without memory, and records the calls to their
`weight_loader`. What a loader writes in any other way is lost, yet reported as loaded. So here it
gets real tensors, as at a first load, filled with NaN: any NaN that stays was not overwritten.
vLLM then turns them into its kernels' formats, at the addresses that CUDA graphs have captured.
"""

from collections.abc import Iterable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors, get_tensor_load_numel
from vllm.model_executor.models.interfaces import supports_multimodal

from actors.weight_sync.bucket import Named
from actors.weight_sync.channel_info import SyncFailed


class Reload:
    """Between its start and `finish`, the model cannot run."""

    @torch.no_grad()
    def __init__(self, model: Any, model_config: Any) -> None:
        self._model = model
        self._model_config = model_config
        # A loader knows a layer by the name that it has without vLLM's LoRA layer around it.
        self._adapted = {
            name: layer
            for name, layer in model.named_modules(remove_duplicate=False)
            if isinstance(layer, BaseLayerWithLoRA)
        }
        for name, layer in self._adapted.items():
            model.set_submodule(name, layer.base_layer)
        for parameter in model.parameters():
            if isinstance(loader := getattr(parameter, "weight_loader", None), partial):
                update_wrapper(loader, loader.func, ["__name__"], [])  # vLLM asks for its name.
        layerwise.initialize_layerwise_reload(model)
        self._layers = {name: layer for name, layer in model.named_modules() if _is_plain(layer)}
        # What a wrapper holds beside its text model is never sent. It stays NaN, so a use shows.
        text = set((model.get_language_model() if supports_multimodal(model) else model).modules())
        self._blanks: list[tuple[str, str]] = []
        for prefix, layer in self._layers.items():
            for name, tensor in _give_memory(layer).items():
                tensor.fill_(torch.nan)
                if layer in text:
                    self._blanks.append((prefix, name))

    @torch.no_grad()
    def load(self, tensors: Iterable[Named]) -> None:
        """Raises SyncFailed unless `tensors`, in a checkpoint's form, overwrite the whole model."""
        try:
            self._model.load_weights(tensors)
        except (KeyError, ValueError, AssertionError) as error:
            raise SyncFailed(f"vLLM does not take the policy's tensors: {error!r:.300}") from error
        stale = [
            f"{prefix}.{name}".lstrip(".")
            for prefix, name in self._blanks
            if not _was_filled(getattr(self._layers[prefix], name))
        ]
        if stale:
            raise SyncFailed(
                f"{len(stale)} of vLLM's tensors were not wholly overwritten, such as {stale[0]}"
            )

    @torch.no_grad()
    def finish(self) -> None:
        for layer in self._layers.values():
            method: Any = getattr(layer, "quant_method", None)
            if hasattr(method, "moe_kernel") and next(layer.parameters()).is_cpu:
                method.moe_kernel = None  # A CPU packs the experts only as it builds this kernel.
            info = layerwise.get_layerwise_info(layer)
            for name, parameter in layer.named_parameters(recurse=False):
                if name not in info.restore_metadata[0]:  # The loader made it, as for a bias.
                    info.kernel_tensors[0].setdefault(name, parameter)
            layerwise._layerwise_process(layer, info)
        layerwise.finalize_layerwise_reload(self._model, self._model_config)
        for name, layer in self._adapted.items():
            self._model.set_submodule(name, layer)


def _is_plain(layer: nn.Module) -> bool:
    """The others are left to vLLM's own reload.

    Attention holds only scales that vLLM computes. A layer that is quantized as it loads has no
    memory of the weights' full size, and all such layers together would not fit.
    """
    quantizes = getattr(getattr(layer, "quant_method", None), "uses_meta_device", False)
    return not quantizes and not is_deferred_attention_layer(layer)


def _give_memory(layer: nn.Module) -> dict[str, Tensor]:
    """Back the layer's tensors with the running model's memory. Returns those to be loaded."""
    info = layerwise.get_layerwise_info(layer)
    parameters, buffers = info.kernel_tensors
    loadable = {}
    for name, tensor in get_layer_tensors(layer).items():
        tensor.weight_loader = layerwise._get_original_loader(tensor)
        live = parameters.get(name, buffers.get(name))
        if tensor.is_meta:
            with info.restore_device:
                tensor = _over(live, tensor)
            setattr(layer, name, tensor)
        if tensor.is_floating_point() and name not in layer._non_persistent_buffers_set:
            loadable[name] = tensor
    return loadable


def _over(live: Tensor | None, form: Tensor) -> Tensor:
    """A tensor like `form`, in the memory of `live` unless a kernel's format has another size."""
    if live is None or (live.dtype, live.numel()) != (form.dtype, form.numel()):
        return materialize_meta_tensor(form)  # type: ignore[no-any-return]
    tensor = live.data.reshape(form.shape)
    tensor.__class__, tensor.__dict__ = form.__class__, form.__dict__.copy()
    return tensor


def _was_filled(tensor: Tensor) -> bool:
    if not tensor.numel() or not tensor.data.amax().isnan():
        return True
    blank = tensor.data.isnan()
    tensor.data.masked_fill_(blank, 0)
    # No checkpoint holds the padding that some kernels ask for.
    return bool(blank.count_nonzero() <= tensor.numel() - get_tensor_load_numel(tensor))
