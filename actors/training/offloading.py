"""Moving tensors off their device and back, without disturbing the views between them."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offloader:
    """Empties each storage where it is, so that whatever points into it is right again later."""

    def __init__(self) -> None:
        self._offloaded: list[tuple[UntypedStorage, UntypedStorage]] = []

    def __bool__(self) -> bool:
        return bool(self._offloaded)

    def offload(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """Of those on `device`. They must not be touched until `restore`."""
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # Other streams may still be using them.
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if tensor.device == device and storage.nbytes() and storage.resizable():
                copy = torch.empty(
                    storage.nbytes(), dtype=torch.uint8, pin_memory=device.type == "cuda"
                ).untyped_storage()
                copy.copy_(storage)
                storage.resize_(0)
                self._offloaded.append((storage, copy))

    def restore(self) -> None:
        while self._offloaded:
            storage, copy = self._offloaded[-1]
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._offloaded.pop()  # Only now, because resizing may run out of memory.
