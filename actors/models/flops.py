"""The arithmetic that a model needs, and the most that a device can do: the two sides of MFU."""

import functools
import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from actors.models.backbone import text_model
from actors.models.placement import default_device
from actors.work import Meter, Work

_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10G": 70,
}
"""Dense, in half precision, from the makers' data sheets. The first whose words all match."""


@functools.cache
def peak_rate(dtype: torch.dtype) -> float:
    """FLOP a second on this process's device: from its data sheet, or else measured."""
    device = default_device()
    if device.type != "cuda":
        return matrix_rate(torch.float32, size=768, tries=5)
    listed = dtype != torch.float32 and listed_rate(torch.cuda.get_device_name(device))
    return listed or matrix_rate(dtype, size=4096, tries=5)


def listed_rate(gpu: str) -> float | None:
    words = set(re.findall(r"\w+", gpu))
    return next((rate * 1e12 for name, rate in _TFLOPS.items() if words >= {*name.split()}), None)


def matrix_rate(dtype: torch.dtype, size: int, tries: int) -> float:
    """FLOP a second, in the fastest of some products of two square matrices."""
    a, b, out = torch.ones(3, size, size, dtype=dtype, device=default_device())
    seconds = []
    for _ in range(tries):
        began = time.perf_counter()
        torch.mm(a, b, out=out)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


class FlopMeter(Meter):
    """Counts what goes through one model: products with its weights, and attention."""

    def __init__(self, pretrained: Any, dtype: torch.dtype, devices: float | None = None) -> None:
        """The model must not be sharded yet. It may be on the meta device."""
        config = pretrained.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # It refuses to give what differs by layer.
            config = config.per_layer_config[0]
        backbone = text_model(pretrained)
        output_layer = pretrained.get_output_embeddings() if pretrained.can_generate() else None
        self._per_token = 2 * _weights_used(backbone, getattr(config, "num_experts_per_tok", None))
        self._per_logits = 2 * _weights_used(output_layer, None) if output_layer else 0
        heads = getattr(config, "num_attention_heads", 0)
        width = getattr(config, "head_dim", None)
        self._per_pair = 4 * (heads * width if width else getattr(config, "hidden_size", 0))
        self._windows = _windows(config)
        self._dtype, self._devices = dtype, math.ceil(devices or 1)
        self._tokens, self._flops = 0, 0.0

    def forward(self, spans: Sequence[range], logits: int = 0) -> float:
        """The FLOPs of a pass over these positions of some sequences, with logits at so many."""
        pairs = sum(
            layers * (_pairs(span.stop, window) - _pairs(span.start, window))
            for window, layers in self._windows.items()
            for span in spans
        )
        tokens = sum(map(len, spans))
        return self._per_token * tokens + self._per_pair * pairs + self._per_logits * logits

    def add(self, flops: float, tokens: int = 0) -> None:
        self._flops += flops
        self._tokens += tokens

    def take(self) -> Work:
        tokens, flops, self._tokens, self._flops = self._tokens, self._flops, 0, 0.0
        ideal = flops and flops / peak_rate(self._dtype) / self._devices
        return Work(tokens=tokens, ideal_seconds=ideal)


def _weights_used(model: nn.Module, chosen_experts: Any) -> int:
    """How many weights multiply each token."""
    count = 0
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):  # Quantized weights have another shape.
            count += module.in_features * module.out_features
        elif not isinstance(module, nn.Embedding):
            for weight in module.parameters(recurse=False):
                if weight.ndim == 3 and "experts" in name and isinstance(chosen_experts, int):
                    count += weight[0].numel() * chosen_experts
                elif weight.ndim > 1:
                    count += weight.numel()
    return count


def _windows(config: Any) -> Counter[float]:
    """How many layers attend how far back. Recurrent layers are left out."""
    window = getattr(config, "sliding_window", None) or math.inf
    if kinds := getattr(config, "layer_types", None):
        reach = {"full_attention": math.inf, "sliding_attention": window}
        reach["chunked_attention"] = getattr(config, "attention_chunk_size", None) or math.inf
        return Counter(reach[kind] for kind in kinds if kind in reach)
    attends = hasattr(config, "num_attention_heads")
    return Counter({window: getattr(config, "num_hidden_layers", 0) * attends})


def _pairs(tokens: int, window: float) -> float:
    """Of a query and a key that it sees, among the first `tokens` of a sequence."""
    near = min(tokens, window)
    return near * (near + 1) / 2 + (tokens - near) * near
