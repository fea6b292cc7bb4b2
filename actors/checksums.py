"""Checksums of stored files, which workers write and the driver verifies."""

import xxhash

from actors import storage


def file_checksum(file: storage.Location) -> str:
    digest = xxhash.xxh3_128()
    for block in storage.blocks(file):
        digest.update(block)
    return digest.hexdigest()
