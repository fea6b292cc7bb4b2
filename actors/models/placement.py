"""Which device and number format a model gets."""

import os
import socket
from typing import Any

import torch

from actors.environ import GIVEN_GPUS
from actors.errors import RunError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if given := int(os.environ.get(GIVEN_GPUS, 0)):
        # Ray counts GPUs without CUDA, so it offers some that torch cannot use.
        remedy = "Install a build of torch for CUDA"
        if torch.version.cuda:
            remedy = f"Check that nvidia-smi there shows CUDA {torch.version.cuda} or later"
        raise RunError(
            f"a worker on {socket.gethostname()} was given {given} GPU(s), but torch "
            f"{torch.__version__} can use none. {remedy}, or set gpus=0 for its role to use the CPU"
        )
    return torch.device("cpu")


def resolve_dtype(setting: str) -> torch.dtype:
    if setting != "auto":
        return _DTYPES[setting]
    if default_device().type == "cpu":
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
