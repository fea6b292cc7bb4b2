"""Checksums of stored files, which workers write and the driver verifies."""

from pathlib import Path

import xxhash


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()
