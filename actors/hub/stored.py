"""A model in an object store. Each node keeps a copy, whose weights arrive once they are needed."""

import fcntl
import json
from functools import partial
from pathlib import Path

import xxhash

from actors import safetensors_header, storage
from actors.errors import InputError
from actors.storage import Uri, objects

_ORIGIN = ".origin"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")
_LARGEST_TOKENIZER = 256 * 2**20


def local_copy(role: str, uri: str) -> Path:
    """A folder with the model's configs and tokenizer. A model that has changed gets a new one."""
    from huggingface_hub import cached_assets_path

    source = storage.locate(role, uri)
    assert isinstance(source, Uri)
    entries = objects.entries(source)
    sizes = {name: entry.size for name, entry in entries.items() if entry.size is not None}
    if not sizes.keys() & {"config.json", "adapter_config.json"}:
        raise InputError(
            f"{role}: {source} has no config.json. Give a folder that save_pretrained wrote"
        )
    version = xxhash.xxh3_64_hexdigest(repr(sorted(entries.items())).encode())
    folder = Path(cached_assets_path("parley", "--".join([source.scheme, *source.parts]), version))
    with (folder / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _ORIGIN).exists():
            for name, size in sizes.items():
                if size <= _LARGEST_TOKENIZER and not name.endswith(_WEIGHTS) and name[0] != ".":
                    storage.copy(source / name, folder / name)
            storage.write_text(
                folder / _ORIGIN, json.dumps({"uri": source.text, "files": [*sizes]})
            )
    return folder


def origin(location: str) -> Uri | None:
    """What this folder is the local copy of."""
    path = Path(location, _ORIGIN)
    return Uri(json.loads(path.read_bytes())["uri"]) if path.is_file() else None


def remote_files(location: str) -> dict[str, Uri]:
    """The files of its origin, by name."""
    if (source := origin(location)) is None:
        return {}
    return {
        name: source / name for name in json.loads(Path(location, _ORIGIN).read_bytes())["files"]
    }


def fetch(file: Uri, to: Path) -> None:
    """Of the workers on a node, one downloads it and the others wait."""
    with to.with_name(f".{to.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not to.exists():
            storage.copy(file, to)


def header_shapes(file: Uri) -> dict[str, tuple[int, ...]]:
    try:
        header = safetensors_header.fetch(partial(storage.read, file))
        tensors, _ = safetensors_header.decode(header)
        end = max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
        if len(header) + end == storage.size(file):
            return {key: tuple(tensor["shape"]) for key, tensor in tensors.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise InputError(f"{file} is damaged. Upload it again")
