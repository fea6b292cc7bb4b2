"""The checkpoints of a run, on a disk or in an object store. docs/checkpoints.md has the format."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from actors import storage
from actors.checksums import file_checksum
from actors.errors import Damaged, InputError
from actors.storage import Location, Uri, objects
from actors.training import slice_file
from orchestrator.checkpoint import in_flight
from orchestrator.checkpoint.manifest import Manifest

FORMAT = 2
_MANIFEST, _STATE = "manifest.json", "state.json"
_SET_ASIDE = "damaged.json"
"""What the manifest of a damaged checkpoint becomes, where its folder cannot be renamed."""
_FOLDER = re.compile(r"step-(?P<step>\d+)(?P<attempt>-[0-9a-f]{16})?")
"""No suffix that a user would give a copy, such as a date, may pass for an attempt."""


@dataclass(frozen=True)
class Checkpoint:
    path: Location
    manifest: Mapping[str, Any]

    @classmethod
    def open(cls, path: Location, blocks: bool = True) -> Self:
        """Verifies every file. The `blocks` of tensors can be left to the ranks that read them."""
        try:
            manifest = json.loads(storage.read_all(path / _MANIFEST))
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {manifest['format']}, and this Parley reads up to "
                    f"{FORMAT}. Upgrade Parley."
                )
            Manifest.model_validate(manifest)
            checkpoint = cls(path, manifest)
            with ThreadPoolExecutor(8) as readers:
                list(readers.map(lambda name: checkpoint._verify(name, blocks), manifest["files"]))
        except OSError as error:
            raise Damaged(f"{error.filename} cannot be read: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Damaged(f"{path / _MANIFEST} is damaged") from None
        return checkpoint

    def _verify(self, name: str, blocks: bool) -> None:
        file, checksum = self.path / name, self.manifest["files"][name]
        of_trainer = name.endswith(".safetensors") and not name.startswith(f"{in_flight.FOLDER}/")
        if self.manifest["format"] > 1 and of_trainer:
            slice_file.verify(file, checksum, blocks)
        elif file_checksum(file) != checksum:
            raise Damaged(f"{file} is damaged: its checksum does not match")

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(storage.read_all(self.path / _STATE))
        return state


class Checkpoints:
    """Each attempt at one has a folder of its own, since workers of an earlier one may still write.

    On a disk, a rename to `step-N` commits it. An object store cannot rename: there the folder is
    `step-N-ATTEMPT` from the start, and counts once it has a manifest.
    """

    def __init__(self, store: Location) -> None:
        self.path = store / "checkpoints"

    def steps(self) -> list[int]:
        return sorted(self._committed())

    def folder(self, step: int) -> Location:
        return self._committed().get(step, self.path / f"step-{step:06}")

    def latest(
        self,
        on_damage: Callable[[Damaged], None],
        known: Mapping[int, Damaged] = {},
        blocks: bool = True,
    ) -> Checkpoint | None:
        """The newest whole one. If all are damaged, starting over is not ours to decide.

        `known` is the damage that workers have found, by step.
        """
        folders = self._committed()
        for step in sorted(folders, reverse=True):
            try:
                if step in known:
                    raise known[step]
                return Checkpoint.open(folders[step], blocks)
            except Damaged as damage:
                if step == min(folders):
                    raise Damaged(
                        f"{damage}, and there is no earlier checkpoint. Restore it from a copy, "
                        f"or remove {self.path} to start over."
                    ) from None
                on_damage(damage)
        return None

    def set_aside_after(self, step: int) -> None:
        """Any later checkpoint is damaged, or it would have been resumed."""
        for later, folder in self._committed().items():
            if later <= step:
                continue
            if isinstance(folder, Path):
                folder.rename(folder.with_name(f"damaged-{later:06}-{secrets.token_hex(2)}"))
            else:
                storage.copy(folder / _MANIFEST, folder / _SET_ASIDE)
                storage.remove(folder / _MANIFEST)

    def begin(self, step: int) -> Location:
        """A new folder to write into. It does not wait for an object store."""
        attempt = f"{step:06}-{secrets.token_hex(8)}"
        if isinstance(self.path, Uri):
            return self.path / f"step-{attempt}"
        for abandoned in self.path.glob(".partial-*"):  # Now, because they take up the disk.
            storage.remove(abandoned)
        (partial := self.path / f".partial-{attempt}").mkdir(parents=True)
        return partial

    def abandon(self, partial: Location) -> None:
        """A full disk gets its room back. An object store that fails is left to `prune`."""
        if isinstance(partial, Path):
            storage.remove(partial)

    def commit(
        self, partial: Location, manifest: Mapping[str, Any], state: Mapping[str, Any]
    ) -> None:
        """Make the files of all roles a checkpoint."""
        storage.write_text(partial / _STATE, json.dumps(state))
        files = {**manifest["files"], _STATE: file_checksum(partial / _STATE)}
        _write_manifest(partial, {"format": FORMAT, **manifest, "files": files})
        if isinstance(partial, Path):
            partial.rename(partial.with_name(f"step-{manifest['step']:06}"))
            storage.sync(partial.parent)

    def amend(self, step: int, **changes: Any) -> None:
        """Change a manifest, as a whole or not at all."""
        folder = self.folder(step)
        _write_manifest(folder, json.loads(storage.read_all(folder / _MANIFEST)) | changes)

    def prune(self, keep: int, best: Collection[int]) -> None:
        """Remove older checkpoints and failed attempts. None may be under way."""
        folders = self._committed()
        kept = {folders[step].name for step in [*sorted(folders)[-keep:], *best] if step in folders}
        for name in filter(_FOLDER.fullmatch, storage.names(self.path)):
            if name not in kept and not storage.exists(self.path / name / _SET_ASIDE):
                _remove(self.path / name)
        if isinstance(self.path, Uri):
            objects.abort_uploads(self.path)

    def _committed(self) -> dict[int, Location]:
        """A disk and an object store each read the other's folders, so a run can be copied."""
        return {
            int(found["step"]): self.path / name
            for name in storage.names(self.path)
            if (found := _FOLDER.fullmatch(name))
            if (isinstance(self.path, Path) and not found["attempt"])
            or storage.exists(self.path / name / _MANIFEST)
        }


def _write_manifest(folder: Location, manifest: Mapping[str, Any]) -> None:
    storage.write_text(folder / _MANIFEST, json.dumps(manifest, indent=1) + "\n")


def _remove(folder: Location) -> None:
    """It stops counting first, so that a kill cannot leave half a checkpoint."""
    if isinstance(folder, Path):
        folder = folder.rename(folder.with_name(f".partial-old-{folder.name}"))
    else:
        storage.remove(folder / _MANIFEST)
    storage.remove(folder)
