"""Keeping kernels that run only on a GPU away from tensors on a CPU.

As it imports a model with linear attention, transformers binds each kernel to the version in `fla`,
`causal_conv1d` or `mamba_ssm` if that package is installed, wherever the model will run. It has no
public way back to the plain torch version, which the bound function wraps.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def choose_by_device(pretrained: nn.Module) -> None:
    for name in {type(module).__module__ for module in pretrained.modules()} & sys.modules.keys():
        namespace = vars(sys.modules[name])
        for key, function in list(namespace.items()):
            if _is_bound_to_package(function):
                namespace[key] = _by_device(function)


def _is_bound_to_package(function: Any) -> bool:
    flag = "is_new_implementation"
    return (
        inspect.isfunction(function)
        and flag in function.__code__.co_freevars
        and inspect.getclosurevars(function).nonlocals[flag]
    )


def _by_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    plain = inspect.unwrap(kernel)
    known = inspect.signature(plain).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if not first.is_cpu:
            return kernel(*args, **kwargs)
        return plain(*args, **{key: value for key, value in kwargs.items() if key in known})

    return call
