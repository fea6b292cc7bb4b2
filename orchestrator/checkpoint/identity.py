"""Telling whether a model is the one that a run began with."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import filter as matching
from functools import partial
from pathlib import Path

import xxhash

from actors import storage
from actors.hub import stored
from actors.hub.source import ModelSource

LOCAL = "local weights"
_PROBES, _PROBE_BYTES = 64, 4096


def model_identity(source: ModelSource) -> str:
    places = ((source.base, source.revision), (source.adapter, source.adapter_revision))
    return " with ".join(_identity(place, revision) for place, revision in places if place)


def _identity(place: str, revision: str | None) -> str:
    """A hub model's name. A folder may move or be overwritten, so its weights are sampled."""
    if not Path(place).is_dir():
        return f"{place} at {revision}" if revision else place
    folder, digest = stored.origin(place) or Path(place), xxhash.xxh3_64()
    names = storage.names(folder)
    with ThreadPoolExecutor(16) as readers:
        for name in matching(names, "*.safetensors") or matching(names, "*model*.bin"):
            size = storage.size(folder / name)
            starts = (size * probe // _PROBES for probe in range(_PROBES))
            read = partial(storage.read, folder / name, size=_PROBE_BYTES)
            digest.update(b"".join(readers.map(read, starts)))
    return f"{LOCAL} {digest.hexdigest()}"
