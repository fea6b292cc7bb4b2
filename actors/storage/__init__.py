"""Whole files in, and ranges of bytes out, of a disk or an object store.

A file that is not there is a FileNotFoundError, and a store that fails is a StoreError.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from actors.errors import InputError
from actors.progress import report_progress
from actors.storage import objects
from actors.storage.objects import Blocks, StoreError
from actors.storage.uri import TIMEOUT, Uri, is_uri, uri_problem

__all__ = ["StoreError", "Uri"]

Location = Path | Uri
"""A file or a folder."""

_BLOCK, _READERS = 8 * 2**20, 4


def locate(key: str, text: str, timeout: float = TIMEOUT) -> Location:
    """The folder that the setting or argument `key` names. A store has to answer now."""
    if not is_uri(text):
        return Path(text).expanduser()
    if problem := uri_problem(text):
        raise InputError(f"{key}: {problem}")
    folder = Uri(text.rstrip("/"), timeout)
    try:
        objects.entries(folder, patient=False)
    except StoreError as error:
        raise InputError(f"{key}: {error}. Check the URI, and the credentials here") from None
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    return folder


def require_writable(key: str, folder: Location) -> None:
    probe = folder / f".probe-{secrets.token_hex(4)}"
    try:
        if isinstance(probe, Uri):
            objects.write(probe, lambda: [b"probe"], patient=False)
        else:
            write_text(probe, "probe")
        remove(probe)
    except (StoreError, OSError) as error:
        reason = str(error).replace(str(probe), str(folder))
        raise InputError(f"{key}: {reason}. Choose a place where you may write") from None


def write(file: Location, blocks: Blocks) -> None:
    """Whole or not at all, durably, and making its folder. Each attempt calls `blocks` anew."""
    if isinstance(file, Uri):
        return objects.write(file, blocks)
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("wb") as stream:
            stream.writelines(blocks())
        sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return sync(file.parent)


def write_text(file: Location, text: str) -> None:
    write(file, lambda: [text.encode()])


def read(file: Location, start: int, size: int) -> bytes:
    """Fewer bytes where the file ends."""
    if isinstance(file, Uri):
        return objects.read(file, start, size)
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(size)


def blocks(file: Location) -> Iterator[bytes]:
    """Its content, of which only a few blocks are in memory at a time."""
    if isinstance(file, Path):
        with file.open("rb") as stream:  # One opening, in case the file is replaced meanwhile.
            yield from iter(lambda: stream.read(_BLOCK), b"")
        return
    end = size(file)
    starts = range(0, end, _BLOCK)
    with ThreadPoolExecutor(_READERS) as readers:
        for first in range(0, len(starts), _READERS):
            yield from readers.map(
                lambda start: read(file, start, min(_BLOCK, end - start)),
                starts[first : first + _READERS],
            )


def read_all(file: Location) -> bytes:
    return b"".join(blocks(file))


def copy(file: Location, to: Location) -> None:
    def reported() -> Iterator[bytes]:
        for block in blocks(file):
            report_progress()
            yield block

    write(to, reported)


def size(file: Location) -> int:
    return objects.size(file) if isinstance(file, Uri) else file.stat().st_size


def names(folder: Location) -> list[str]:
    """Of its entries, in order. A folder that does not exist has none."""
    if isinstance(folder, Uri):
        return sorted(objects.entries(folder))
    return sorted(entry.name for entry in folder.glob("*"))


def exists(place: Location) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        size(place)
        return True
    return False


def holds(file: Location, text: str) -> bool:
    return exists(file) and read_all(file) == text.encode()


def remove(place: Location) -> None:
    """A file, or a folder with all that is in it. It need not exist."""
    if isinstance(place, Uri):
        objects.remove(place)
    elif place.is_dir() and not place.is_symlink():
        shutil.rmtree(place, ignore_errors=True)  # A worker that was given up may still write.
    else:
        place.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
