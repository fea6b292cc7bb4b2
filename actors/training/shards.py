"""A trainer's files in a checkpoint.

Every tensor is stored whole and in fp32, under its parameter's name. Ranks only divide the
writing, so any number of them, at any ZeRO stage, can read the result. So can `parley export`.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from actors.checksums import file_checksum
from actors.progress import report_progress

STANDARDIZER = "standardizer"
"""The part that holds the statistics of a head's input, if it has any."""


def write(folder: Path, rank: int, parts: dict[str, dict[str, Tensor]]) -> dict[str, str]:
    """Move each part into a file, durably. Returns each file's checksum by name."""
    folder.mkdir(exist_ok=True)
    checksums = {}
    for part in list(parts):
        path = folder / f"{part}-{rank:05}.safetensors"
        save_file(parts.pop(part), path)
        with path.open("rb") as file:
            os.fsync(file.fileno())
        checksums[path.name] = file_checksum(path)
    return checksums


class Part(Mapping[str, Tensor]):
    """The tensors of one part, from the files of all ranks, read one at a time."""

    def __init__(
        self, folder: Path, part: str, rename: Callable[[str], str | None] = lambda name: name
    ) -> None:
        """`rename` gives a saved tensor's name in the model, or None to leave it out."""
        paths = sorted(folder.glob(f"{part}-*.safetensors"))
        files: list[Any] = [safe_open(path, "pt") for path in paths]
        self._files = {
            name: (file, saved)
            for file in files
            for saved in file.keys()  # noqa: SIM118
            if (name := rename(saved))
        }

    def mismatches(self, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        """The names that only one side has, or that have another shape here."""
        own = {
            (name, tuple(f.get_slice(key).get_shape())) for name, (f, key) in self._files.items()
        }
        wanted = {(name, tuple(shape)) for name, shape in shapes.items()}
        return sorted({name for name, _ in own ^ wanted})

    def __getitem__(self, name: str) -> Tensor:
        file, saved = self._files[name]
        tensor: Tensor = file.get_tensor(saved)
        report_progress()
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
