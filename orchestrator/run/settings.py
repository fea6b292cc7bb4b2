"""Settings that `parley set` changed, which outlast the job."""

import json
import time
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter
from typing_extensions import TypedDict

from actors import storage
from actors.errors import InputError
from orchestrator.checkpoint.store import Checkpoint
from orchestrator.config import bundles
from orchestrator.config.change import decoded, encoded
from orchestrator.config.differences import Difference, describe, differences
from orchestrator.config.loader import load, plain
from orchestrator.config.schema import JobConfig
from orchestrator.telemetry import records
from orchestrator.telemetry.folder import CHANGES, RunFolder
from orchestrator.telemetry.journal import Journal

_PLACES = ("run.dir", "run.address", "checkpoint.uri")
"""Where a run is says nothing about what it does."""


class _Changed(TypedDict):
    configured: Any
    value: Any


class _Record(TypedDict):
    count: NonNegativeInt
    settings: dict[str, _Changed]
    files: list[dict[str, str]]
    """In base 64, for each rewarder."""


class Settings:
    """A change holds until the config, with its command line, says something new about that key."""

    def __init__(self, given: JobConfig) -> None:
        """Before the preflight, which must not stumble over a rewarder that has been replaced."""
        self.current = self._given = given
        self.count = 0
        """Of the changes in the run's whole life."""
        self._folder = Path(given.run.dir).expanduser().absolute()
        record = given.store() / CHANGES
        if storage.exists(record):
            try:
                if not (found := records.parse(storage.read_all(record), TypeAdapter(_Record))):
                    raise InputError("the file is damaged")
                self._recall(found)
            except (InputError, ValueError) as error:
                raise InputError(
                    f"{record}: what `parley set` changed cannot be applied again: {error}. "
                    "To go on with the config alone, remove that file"
                ) from None

    def announce(self, journal: Journal, checkpoint: Checkpoint | None) -> None:
        """As a run starts, and before its config.yaml is written anew."""
        self._remember(journal.folder)
        for change in describe(self._since_given):
            journal.note(f"From `parley set`: {change}")
        if checkpoint and (changed := self._since_last_run()):
            journal.event(
                "change", None, "; ".join(changed), time.monotonic(), step=checkpoint.step
            )

    def adopt(self, config: JobConfig, folder: RunFolder) -> None:
        self.current, self.count = config, self.count + 1
        self._remember(folder)

    def _remember(self, folder: RunFolder) -> None:
        """With the files that were sent along, so that this one record is all that it takes."""
        if self.count:
            found = self._since_given.items()
            settings = {key: {"configured": old, "value": new} for key, (old, new) in found}
            rewarders = getattr(self.current, "rewards", {}).values()
            files = [encoded(bundles.bundles_of(each, self._folder)) for each in rewarders]
            record = {"count": self.count, "settings": settings, "files": files}
            folder.write(CHANGES, json.dumps(record, indent=1) + "\n")
        else:  # If it was removed from `checkpoint.uri`, this copy must not bring it back.
            (folder.path / CHANGES).unlink(missing_ok=True)

    def _recall(self, record: _Record) -> None:
        given = bundles.relative(self._given, self._folder)
        settings = plain(given)
        for key, change in record["settings"].items():
            *path, name = key.split(".")
            section = settings
            for each in path:
                section = section.get(each) if isinstance(section, dict) else None
            if isinstance(section, dict) and section.get(name) == change["configured"]:
                section[name] = change["value"]
        for files in record["files"]:
            bundles.unpack(decoded(files), self._folder)
        self.current, self.count = load(type(given), settings), record["count"]
        bundles.anchor(self.current, self._folder)

    @property
    def _since_given(self) -> dict[str, Difference]:
        return differences(
            *(bundles.relative(c, self._folder) for c in (self._given, self.current))
        )

    def _since_last_run(self) -> list[str]:
        try:
            last = load(type(self.current), str(self._folder / "config.yaml"))
        except InputError:
            return ["any setting may have changed, since the last config.yaml does not load"]
        found = differences(*(bundles.lasting(c, self._folder, {}) for c in (last, self.current)))
        return describe({key: each for key, each in found.items() if key not in _PLACES})
