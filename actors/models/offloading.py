"""How a frozen model takes turns on a shared GPU. Light to import: torch waits."""

from typing import Any


class Offloadable:
    model: Any

    def sleep(self) -> None:
        import torch

        self.model.to("cpu")
        torch.cuda.empty_cache()

    def wake(self) -> None:
        from actors.models.placement import default_device

        self.model.to(default_device())
