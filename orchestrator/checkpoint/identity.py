"""Telling whether a model is the one that a run began with."""

from pathlib import Path

import xxhash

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
    digest = xxhash.xxh3_64()
    for path in sorted(p for p in Path(place).iterdir() if p.suffix == ".safetensors") or sorted(
        Path(place).glob("*model*.bin")
    ):
        size = path.stat().st_size
        with path.open("rb") as file:
            for probe in range(_PROBES):
                file.seek(size * probe // _PROBES)
                digest.update(file.read(_PROBE_BYTES))
    return f"{LOCAL} {digest.hexdigest()}"
