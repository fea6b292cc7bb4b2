"""Keeping a run's records at `checkpoint.uri`, so that the run outlives its folder.

A store has no locks. It holds the mark of the driver that started last, and no other may commit.
"""

import json
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from typing_extensions import TypedDict

from actors import storage
from actors.errors import InputError, RunError
from actors.hub.publishing import copy_tree, publishing
from actors.storage import Location, Uri
from orchestrator.checkpoint.store import Checkpoints
from orchestrator.telemetry.folder import DRIVER, EXPORTED, RECORDS, WRITTEN, RunFolder

_POINTER = ".store"
"""In a run folder: the `uri` of its store, and the `mark` that it last left there."""
_UPLOADING = threading.Lock()
"""A checkpoint's slow upload must not end after that of a live change, and undo it."""


class _Pointer(TypedDict):
    uri: str
    mark: str | None


def require_same_run(folder: RunFolder) -> None:
    """Refuse a folder and a store of which one would overwrite the other's run."""
    known, local = folder.read(_POINTER, {}, _Pointer), Checkpoints(folder.path).steps()
    if not folder.is_mirrored:
        if known:
            raise InputError(
                f"checkpoint.uri: the run in {folder.path} keeps its checkpoints in "
                f"{known['uri']}. Set it to that, or choose another run.dir."
            )
        return
    store, mark = folder.store, _mark(folder.store)
    saved, home = Checkpoints(store).steps(), known.get("uri", str(folder.path) if local else None)
    is_copy = saved and (mark == known.get("mark") if mark else local and local[-1] in saved)
    if home not in (None, str(store)) and not is_copy:
        raise InputError(
            f"checkpoint.uri: the run in {folder.path} has its checkpoints in {home}, and not in "
            f"{store}. Copy all of that folder there first, or choose another run.dir."
        )
    if not (saved or mark) and (taken := [n for n in storage.names(store) if n in WRITTEN]):
        raise InputError(
            f"checkpoint.uri: {store} holds no run, and one would overwrite its {taken[0]}. "
            "Choose another folder."
        )


def download_records(folder: RunFolder, role: str) -> None:
    """Unless this folder's driver was the last one, whose records are the newest."""
    if not folder.is_mirrored:
        return
    known, mark = folder.read(_POINTER, None, _Pointer), _mark(folder.store)
    if known and known["mark"] == mark:
        return
    exported = folder.read(EXPORTED, None)
    # A store that no driver has used is a copy. What was left out of that must stay here.
    names = [name for name in RECORDS if mark or storage.exists(folder.store / name)]
    _copy_records(folder.store, folder.path, names)
    if exported not in (None, folder.read(EXPORTED, None)):
        storage.remove(folder.path / role)  # The run has gone on elsewhere, to another model.
    _point(folder, None)


def claim(folder: RunFolder) -> None:
    if folder.is_mirrored:
        storage.require_writable("checkpoint.uri", folder.store)
        storage.write_text(*folder.mark)
        _point(folder, folder.mark[1])


def upload_records(folder: RunFolder) -> None:
    if not folder.is_mirrored:
        return
    if _mark(folder.store) != folder.mark[1]:
        raise RunError(f"another run has taken over {folder.store}")
    with _UPLOADING:
        _copy_records(folder.path, folder.store)


def download_model(folder: RunFolder, role: str) -> Location:
    """Returns where the final model is: also in the run folder, if the driver's disk has room."""
    stored, local = folder.store / role, folder.path / role
    if folder.is_mirrored:
        size = sum(storage.size(stored / name) for name in storage.names(stored))
        if 2 * size > shutil.disk_usage(folder.path).free:
            storage.remove(local)  # It would be that of an earlier step.
            return stored
        with publishing(local) as staging:
            copy_tree(stored, staging)
    return local


def store_of(run: str) -> Location:
    """Where the checkpoints of a run folder, or of a URI, are."""
    place = storage.locate("RUN_DIR", run)
    if isinstance(place, Path) and (known := RunFolder(place, "").read(_POINTER, None, _Pointer)):
        return storage.locate("RUN_DIR", known["uri"])
    return place


@contextmanager
def readable(run: str, names: Collection[str] = RECORDS) -> Iterator[Path]:
    """A run folder as it is. For a URI, a temporary one with these records."""
    place = storage.locate("RUN_DIR", run)
    if not isinstance(place, Uri):
        yield place
        return
    if not storage.exists(place / "config.yaml"):
        raise InputError(f"{place} has no config.yaml. Give the URI that checkpoint.uri names")
    with tempfile.TemporaryDirectory(prefix="parley-run-") as temporary:
        copy = Path(temporary, *place.parts)
        _copy_records(place, copy, names)
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy), str(place))) from None


def _copy_records(source: Location, to: Location, names: Collection[str] = RECORDS) -> None:
    present, before = storage.names(source), storage.names(to)
    for name in names:
        top = name.partition("/")[0]
        if top in present and storage.exists(source / name):
            storage.copy(source / name, to / name)
        elif top in before:
            storage.remove(to / name)


def _point(folder: RunFolder, mark: str | None) -> None:
    folder.write(_POINTER, json.dumps({"uri": str(folder.store), "mark": mark}))


def _mark(store: Location) -> str | None:
    try:
        return storage.read(store / DRIVER, 0, 64).decode(errors="replace")
    except FileNotFoundError:
        return None
