"""One rank's training state as plain bytes, for a successor with the same layout.

The file is host memory that another process holds. It never leaves the node or outlasts the run,
so it needs neither the index nor the checksums of a checkpoint.
"""

import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from actors.errors import Damaged, RunError
from actors.progress import report_progress
from actors.training.engine import TrainingEngine
from actors.training.shards import MOMENTS, WEIGHTS

_PIECE = 2**24  # Bytes that pass from the device to the file at a time.


def size(engine: TrainingEngine) -> int:
    """In bytes."""
    return sum(map(len, _pieces(engine)))


def write(file: Path, engine: TrainingEngine, statistics: dict[str, Tensor]) -> None:
    """In place, since memory that is new to the file takes longer to write."""
    buffer = _buffer(engine)
    try:
        with file.open("r+b") as stream:
            pickle.dump((engine.counters, {k: v.cpu() for k, v in statistics.items()}), stream)
            for piece in _pieces(engine):
                stream.write(buffer[: len(piece)].copy_(piece).numpy().data)
                report_progress()
    except OSError as error:
        raise RunError(f"host memory cannot be written: {error}") from None


def read(file: Path, engine: TrainingEngine) -> dict[str, Tensor]:
    """Returns the `statistics` that were written."""
    buffer = _buffer(engine)
    with engine.restoring():
        try:
            with file.open("rb") as stream:
                counters, statistics = pickle.load(stream)
                for piece in _pieces(engine):
                    if stream.readinto(buffer[: len(piece)].numpy().data) < len(piece):
                        raise EOFError("it ends early")
                    piece.copy_(buffer[: len(piece)])
                    report_progress()
        except (OSError, EOFError) as error:
            raise Damaged(f"it cannot be read: {error}") from None
    engine.counters = counters
    return {name: values.to(engine.device) for name, values in statistics.items()}


def _pieces(engine: TrainingEngine) -> Iterator[Tensor]:
    """Views of all that this rank holds, as bytes."""
    for part in (WEIGHTS, *MOMENTS):
        for held in engine.held(part).values():
            if len(held.values):
                yield from held.values.view(torch.uint8).split(_PIECE)


def _buffer(engine: TrainingEngine) -> Tensor:
    return torch.empty(_PIECE, dtype=torch.uint8, pin_memory=engine.device.type == "cuda")
