"""How a frozen model takes turns on a shared GPU."""

from typing import Any

import torch

from actors.models.placement import default_device


class Sleeper:
    model: Any

    def sleep(self) -> None:
        self.model.to("cpu")
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self.model.to(default_device())
