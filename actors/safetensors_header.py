"""The start of a safetensors file. The library reads and writes only whole, local files."""

import json
from collections.abc import Callable, Mapping
from typing import Any

_PREFIX = 8  # Bytes that give the length of the JSON after them.
_LONGEST = 10**8  # As in the library.


def encode(tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> bytes:
    """Padded, so that the tensors after it are aligned."""
    text = json.dumps({"__metadata__": metadata, **tensors}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_PREFIX, "little") + text


def fetch(read: Callable[[int, int], bytes]) -> bytes:
    """`read` takes a start and a size. What a damaged file gives, `decode` refuses."""
    prefix = read(0, _PREFIX)
    length = int.from_bytes(prefix, "little")
    return prefix + read(_PREFIX, length if length <= _LONGEST else 0)


def decode(header: bytes) -> tuple[dict[str, Any], dict[str, str]]:
    """Each tensor's entry, and the metadata."""
    tensors = json.loads(header[_PREFIX:])
    return tensors, tensors.pop("__metadata__", {})
