"""The choices of `algorithm.loss`: one module each, with a function `loss` and an `AVERAGE`.

The function's keyword arguments are the settings that it takes, with their defaults, and `AVERAGE`
is its default `loss_average`. Reading a config imports them, so they do not import torch.
"""

import importlib
import pkgutil
from types import ModuleType

BUILT_IN: dict[str, ModuleType] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
}
