"""A model's files, in a folder or on the hub, and what their headers say. Loads no weights."""

import functools
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from actors.errors import InputError
from actors.hub import stored

Shapes = dict[str, tuple[int, ...]]


def find(location: str, name: str, revision: str | None, *, download: bool = True) -> Path | None:
    """The file `name` of a folder or hub repository, or None if it has none."""
    if Path(location).is_dir():
        path = Path(location, name)
        remote = None if path.is_file() else stored.remote_files(location).get(name)
        if remote and (download or path.suffix == ".bin"):  # A pickle has no header to read.
            stored.fetch(remote, path)
        return path if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(
            hf_hub_download(location, name, revision=revision, local_files_only=not download)
        )
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError):
        return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Save the model again") from None


def weight_files(
    location: str, revision: str | None, stem: str = "model", *, download: bool = True
) -> list[Path]:
    """Every shard of a checkpoint, or none if one is missing."""
    get = functools.partial(find, location, revision=revision, download=download)
    for name in (f"{stem}.safetensors", "pytorch_model.bin" if stem == "model" else f"{stem}.bin"):
        if whole := get(name):
            return [whole]
        if index := get(f"{name}.index.json"):
            names = sorted(set(read_json(index).get("weight_map", {}).values()))
            shards = [path for name in names if (path := get(name))]
            return shards if len(shards) == len(names) else []
    return []


def read_shapes(paths: list[Path]) -> Shapes:
    shapes: Shapes = {}
    for path in paths:
        if path.suffix == ".bin":
            shapes |= {key: tuple(value.shape) for key, value in _unpickle(path).items()}
            continue
        try:
            with safe_open(path, "numpy") as file:
                keys = file.keys()
                shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Fetch or save it again") from None
    return shapes


@functools.cache
def remote_shapes(location: str, revision: str | None) -> Shapes:
    """From the headers on the hub or in an object store. Empty if that does not give them."""
    from huggingface_hub import constants, get_safetensors_metadata

    if remote := stored.remote_files(location):
        names = {"model.safetensors"}
        if names - remote.keys() and (
            index := find(location, "model.safetensors.index.json", None)
        ):
            names = set(read_json(index).get("weight_map", {}).values())
        whole = [] if names - remote.keys() else sorted(names)
        return {k: v for name in whole for k, v in stored.header_shapes(remote[name]).items()}
    if Path(location).is_dir() or constants.HF_HUB_OFFLINE:
        return {}
    try:
        shards = get_safetensors_metadata(location, revision=revision).files_metadata.values()
    except Exception:  # Whatever kept the headers from us, loading checks the same things.
        return {}
    return {key: tuple(info.shape) for shard in shards for key, info in shard.tensors.items()}


def read_tensors(paths: list[Path], keys: set[str]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in paths:
        if path.suffix == ".bin":
            tensors |= {key: value for key, value in _unpickle(path).items() if key in keys}
            continue
        with safe_open(path, "pt") as file:
            tensors |= {key: file.get_tensor(key) for key in keys.intersection(file.keys())}
    return tensors


def _unpickle(path: Path) -> dict[str, Any]:
    import zipfile

    import torch

    return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
