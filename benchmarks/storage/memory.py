"""The memory that a process needs in order to upload a large file, and to download it."""

import multiprocessing
import re
import tempfile
from pathlib import Path

from actors import storage

MIB, SIZE = 2**20, 512


def peak() -> int:
    """In MiB, since the last call."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    assert found
    return int(found[1]) // 1024


def transfer(file: storage.Uri, to: Path) -> None:
    block = b"x" * 8 * MIB
    storage.write_text(file, "The client is loaded by now.")
    peak()
    before = peak()
    storage.write(file, lambda: [block] * (SIZE // 8))
    print(f"uploading {SIZE} MiB: {peak() - before} MiB more")
    storage.copy(file, to)
    print(f"downloading it: {peak() - before} MiB more")


def main() -> None:
    from benchmarks.storage.bucket import serving  # The process that is measured needs none of it.

    with tempfile.TemporaryDirectory() as scratch, serving(Path(scratch)) as s3:
        arguments = storage.Uri(s3.uri) / "file", Path(scratch, "file")
        process = multiprocessing.get_context("spawn").Process(target=transfer, args=arguments)
        process.start()
        process.join()


if __name__ == "__main__":
    main()
