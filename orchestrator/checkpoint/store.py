"""The checkpoints of a run folder. docs/checkpoints.md describes the format."""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from actors.checksums import file_checksum
from actors.errors import Damaged, InputError
from actors.training import slice_file

FORMAT = 2


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Mapping[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Verifies every file."""
        try:
            manifest = json.loads((path / "manifest.json").read_bytes())
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {manifest['format']}, and this Parley reads up to "
                    f"{FORMAT}. Upgrade Parley."
                )
            for name, checksum in manifest["files"].items():
                if manifest["format"] > 1 and name.endswith(".safetensors"):
                    slice_file.verify(path / name, checksum, blocks=True)
                elif file_checksum(path / name) != checksum:
                    raise Damaged(f"{path / name} is damaged: its checksum does not match")
        except OSError as error:
            raise Damaged(f"{error.filename} cannot be read: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{path / 'manifest.json'} is damaged") from None
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads((self.path / "state.json").read_bytes())
        return state


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "checkpoints"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.path.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step:06}"

    def latest(self, on_damage: Callable[[Damaged], None]) -> Checkpoint | None:
        """The newest whole one. If all are damaged, starting over is not ours to decide."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return Checkpoint.open(self.folder(step))
            except Damaged as damage:
                if step == steps[0]:
                    raise Damaged(
                        f"{damage}, and there is no earlier checkpoint. Restore it from a copy, "
                        f"or remove {self.path} to start over."
                    ) from None
                on_damage(damage)
        return None

    def set_aside_after(self, step: int) -> None:
        """Any later checkpoint is damaged, or it would have been resumed."""
        for later in (each for each in self.steps() if each > step):
            self.folder(later).rename(self.path / f"damaged-{later:06}-{secrets.token_hex(2)}")

    def begin(self, step: int) -> Path:
        """A new folder to write into. Workers of an earlier attempt may still write to theirs."""
        for abandoned in self.path.glob(".partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        partial = self.path / f".partial-{step:06}-{secrets.token_hex(4)}"
        partial.mkdir(parents=True)
        return partial

    def commit(self, partial: Path, manifest: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """One rename makes the files of all roles a checkpoint."""
        _write(partial / "state.json", json.dumps(state))
        files = {**manifest["files"], "state.json": file_checksum(partial / "state.json")}
        described = {"format": FORMAT, **manifest, "files": files}
        _write(partial / "manifest.json", json.dumps(described, indent=1) + "\n")
        for folder in (*(path for path in partial.iterdir() if path.is_dir()), partial):
            _sync(folder)
        partial.rename(self.folder(manifest["step"]))
        _sync(self.path)

    def amend(self, step: int, **changes: Any) -> None:
        """Change a manifest, as a whole or not at all."""
        path = self.folder(step) / "manifest.json"
        amended = json.dumps(json.loads(path.read_bytes()) | changes, indent=1) + "\n"
        _write(partial := path.with_suffix(".partial"), amended)
        partial.replace(path)

    def prune(self, keep: int, best: Collection[int]) -> None:
        for step in self.steps()[:-keep]:
            if step not in best:
                # Renamed first, so that a kill cannot leave half a checkpoint under its name.
                shutil.rmtree(self.folder(step).rename(self.path / f".partial-old-{step:06}"))


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
