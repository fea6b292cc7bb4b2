"""The samples in flight of a stage's state. A trainer's ranks write and read them, a chunk each."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import xxhash

from actors import storage
from actors.errors import DataLost, RunError
from actors.storage import Location
from actors.types.held import Held
from actors.types.sample import Sample
from actors.types.trajectory import Trajectory
from orchestrator.algorithm.returns import groups
from orchestrator.checkpoint import trajectories
from orchestrator.clients.chunks import chunks, compute
from orchestrator.cluster.trainers import TrainerGroup

FOLDER = "in_flight"


async def save(
    state: Mapping[str, Any], checkpoint: Location, ranks: TrainerGroup[Any]
) -> tuple[Mapping[str, Any], dict[str, str]]:
    """Returns the state as JSON, which names the files, and those files' checksums."""
    if not (batch := list(chain(*state.get("in_flight") or ()))):
        return state, {}
    parts = {
        f"{FOLDER}/samples-{number:05}.safetensors": Held.all(each.sampled for each in batch[chunk])
        for number, chunk in enumerate(chunks(batch))
    }
    writing = [part.then(_write, checkpoint / name) for name, part in parts.items()]
    try:
        files = dict(zip(parts, await compute(ranks, writing), strict=True))
    except DataLost:  # A resume samples them anew.
        files = {}
    return {**state, "in_flight": list(files)}, files


async def load(
    state: Mapping[str, Any], checkpoint: Location, step: int, ranks: TrainerGroup[Any]
) -> Mapping[str, Any]:
    """From the JSON of the checkpoint of this step, to the state that `save` was given."""
    if not (stored := state.get("in_flight")):
        return state
    if isinstance(stored[0], str):
        reading = [Held.of(checkpoint / name).then(_read) for name in stored]
        batch = list(chain(*await compute(ranks, reading)))
    else:
        batch = list(map(Sample.of, trajectories.from_format_1(stored, step + 1)))
    return {**state, "in_flight": groups(batch)}


def _write(batch: Sequence[Trajectory], file: Location) -> str:
    content = trajectories.encode(batch)
    try:
        storage.write(file, lambda: [content])
    except OSError as error:  # As an unforeseen error, a full disk would cost the rank its life.
        raise RunError(f"the samples in flight could not be written: {error}") from None
    return xxhash.xxh3_128_hexdigest(content)


def _read(file: Location) -> list[Sample]:
    return list(map(Sample.of, trajectories.decode(storage.read_all(file))))
