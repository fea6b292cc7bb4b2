"""Which device and number format a model gets."""

from typing import Any

import torch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def resolve_dtype(setting: str) -> torch.dtype:
    if setting != "auto":
        return _DTYPES[setting]
    if not torch.cuda.is_available():
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def device_map(gpus: float | None) -> Any:
    """Where `from_pretrained` puts a frozen model: on one device, or over all that it sees."""
    if gpus == 0:
        return {"": "cpu"}
    if gpus and gpus > 1 and torch.cuda.device_count() > 1:
        return "balanced"
    return {"": default_device()}
