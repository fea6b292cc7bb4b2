"""Putting a model's folder in place, so that half a model never loads."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from actors import storage
from actors.storage import Location, Uri, objects

_STAGING = ".partial"
_CONFIGS = ("config.json", "adapter_config.json")
_OF_A_MODEL = (".safetensors", ".json", ".jinja")


def contents(folder: Location) -> list[str]:
    """Without what a new file system, or a killed export, leaves there."""
    return [name for name in storage.names(folder) if name not in (_STAGING, "lost+found")]


@contextmanager
def publishing(folder: Location) -> Iterator[Path]:
    """Yields an empty local folder, whose files then replace the model in `folder`.

    That itself stays, since it may be a mount point, a link or someone's working directory.
    Nothing loads without its config, so the old one goes first and the new one comes last.
    """
    with _staging(folder) as staging:
        yield staging
        for name in sorted(contents(folder), key=lambda name: name not in _CONFIGS):
            if name.endswith(_OF_A_MODEL) or (staging / name).exists():
                storage.remove(folder / name)
        for path in sorted(staging.iterdir(), key=lambda path: path.name in _CONFIGS):
            if isinstance(folder, Uri):
                copy_tree(path, folder / path.name)
            else:
                path.rename(folder / path.name)


def copy_tree(source: Location, to: Location) -> None:
    """A file, or a folder with all that is in it."""
    names = storage.names(source)
    if not (names or (isinstance(source, Path) and source.is_dir())):
        storage.copy(source, to)
    for name in names:
        copy_tree(source / name, to / name)


@contextmanager
def _staging(folder: Location) -> Iterator[Path]:
    if isinstance(folder, Uri):
        objects.abort_uploads(folder)
        with tempfile.TemporaryDirectory(prefix="parley-export-") as temporary:
            yield Path(temporary)
        return
    staging, is_new = folder.resolve() / _STAGING, not folder.exists()
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # Only if it has stayed empty.
                staging.parent.rmdir()
