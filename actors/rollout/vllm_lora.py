"""The policy's adapters in vLLM's own LoRA layers, with proof that those can hold them.

vLLM reads adapters only from files, and passes over any that it has no layer for. It also puts an
adapter's rows in a checkpoint's order, even where its loader has reordered the weight's.
"""

import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from actors.models.lora import Adapter
from actors.rollout.outline import ADAPTER_ID, Outline
from actors.rollout.vllm_reload import Reload
from actors.weight_sync.channel_info import SyncFailed
from actors.weight_sync.receiver import Weights

# With LoRA on, vLLM gives fused experts a slower kernel that can adapt them, and that a CPU lacks.
# They never have adapters here.
FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)


class AdapterSlot:
    """The one adapter that every request uses."""

    def __init__(self, model: Any, outline: Outline) -> None:
        self._model = model
        self._manager = model.lora_manager
        self._outline = outline
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        names = list(outline.saved_names.values())
        names = mapper.get_rename_mapper().apply_list(names) if mapper else names
        self._names = {
            target: name.removesuffix(".weight")
            for target, name in zip(outline.saved_names, names, strict=True)
        }

    def fill(self, adapters: Mapping[str, Adapter]) -> None:
        if odd := adapters.keys() ^ self._names.keys():
            raise SyncFailed(f"the engine and the policy differ in whether they adapt {min(odd)}")
        layers = {}
        for target, name in self._names.items():
            each = adapters[target]
            rank, scaled = len(each.a), each.b * each.scale
            layers[name] = LoRALayerWeights(name, rank, rank, each.a.cpu(), scaled.cpu())
        self._manager.remove_all_adapters()
        self._manager.add_adapter(LoRAModel(ADAPTER_ID, rank, layers))
        self._manager.activate_adapter(ADAPTER_ID)

    @torch.no_grad()
    def misfits(self, model_config: Any, device: torch.device) -> list[str]:
        """The targets whose adapters vLLM would drop or misplace. It overwrites every weight.

        Each target is loaded with the product of its adapter's factors, by the model's own loader.
        A layer and its adapter must then compute the same.
        """
        layers = self._layers()
        if unplaced := [target for target in self._names if target not in layers]:
            return unplaced
        random = torch.Generator().manual_seed(0)  # Every tensor-parallel rank draws the same.

        def signs(*shape: int) -> Tensor:
            """Exact in any precision."""
            return (torch.randint(2, shape, generator=random) * 2 - 1).to(
                device, model_config.dtype
            )

        probes = {
            target: replace(each, a=signs(1, each.a.shape[1]), b=signs(len(each.b), 1), scale=1)
            for target, each in self._outline.adapters.items()
        }
        zeros = (
            (name, torch.zeros_like(form, device=device))
            for name, form in self._outline.tensors.items()
        )
        reload = Reload(self._model, model_config)
        try:
            reload.load(Weights(probes, zeros, self._outline.architecture).as_saved(merge=True))
            self.fill(probes)
        except (SyncFailed, RuntimeError, ValueError, AssertionError):
            traceback.print_exc()  # Factors of the wrong shape, or a fault that a sync will show.
            return list(layers)
        finally:
            reload.finish()
        return [
            target
            for target, layer in layers.items()
            if not _agrees(layer, signs(8, layer.input_size))
        ]

    def _layers(self) -> dict[str, Any]:
        """By target: the layer that runs its adapter. Some hold several, as for q, k and v."""
        # Latent attention folds the weight of a layer that it holds into its own kernels.
        attentions = filter(is_deferred_attention_layer, self._model.modules())
        folded = {inner for attention in attentions for inner in attention.modules()}
        by_name = {
            part: layer
            for name, layer in self._manager.modules.items()
            if layer.base_layer not in folded
            for part in self._manager.packed_modules.get(name, [name])
        }
        return {target: by_name[name] for target, name in self._names.items() if name in by_name}


def _agrees(layer: Any, inputs: Tensor) -> bool:
    """Whether the layer's adapter, on this rank, is the same linear map as its weight."""
    base = layer.base_layer
    expected = base.quant_method.apply(base, inputs.to(base.params_dtype), None).float()
    slices = zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)
    found = torch.cat([inputs @ a[0, 0].T @ b[0, 0].T for a, b in slices], dim=1).float()
    return found.shape == expected.shape and bool((found - expected).norm() < expected.norm() / 20)
