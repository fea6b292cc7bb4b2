"""How `parley set` reaches a run: by a file in its folder, which only a writer can put there.

Each side holds a lock for as long as it lives, so neither waits for one that has been killed.
"""

import fcntl
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actors.errors import InputError, RunError

POLL_SECONDS = 0.1
_LISTENING = ".listening"


class NobodyListens(InputError):
    """No run is alive in the folder."""


@dataclass(frozen=True)
class Letter:
    path: Path

    @property
    def withdrawn(self) -> bool:
        return not _is_held(self.path)

    def answer(self, **answer: Any) -> None:
        """The sender reads it once the letter is gone."""
        if not self.withdrawn:
            with suppress(OSError):  # A full disk must not keep the letter there for ever.
                self.path.with_suffix(".answer").write_text(json.dumps(answer))
        self.path.unlink(missing_ok=True)


@contextmanager
def listening(folder: Path) -> Iterator[None]:
    with (folder / _LISTENING).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A sender has it only for a moment.
        try:
            yield
        finally:
            with suppress(OSError):
                while letter := oldest_letter(folder):
                    letter.answer(error="the run has ended")


def oldest_letter(folder: Path) -> Letter | None:
    return min(map(Letter, folder.glob(".change-*.request")), key=str, default=None)


def send(folder: Path, content: bytes) -> dict[str, Any]:
    """Wait for the run's answer."""
    if not _is_held(folder / _LISTENING):
        raise NobodyListens(
            f"no run is alive in {folder}, or it is still starting. "
            "To change one that has ended, give the settings to the command that resumes it"
        )
    stem = folder / f".change-{time.time_ns()}-{secrets.token_hex(4)}"
    request, reply = stem.with_suffix(".request"), stem.with_suffix(".answer")
    try:
        letter = stem.open("xb")
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror}. Only those who can may change its run"
        ) from None
    try:
        with letter:
            fcntl.flock(letter, fcntl.LOCK_EX)
            letter.write(content)
            letter.flush()
            stem.replace(request)
            while request.exists() and _is_held(folder / _LISTENING):
                time.sleep(POLL_SECONDS)
            with suppress(FileNotFoundError, ValueError):
                return dict(json.loads(reply.read_bytes()))
        raise RunError(f"the run in {folder} gave no answer. Its config.yaml has its settings")
    finally:
        for path in (stem, request, reply):
            with suppress(OSError):
                path.unlink()


def _is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # One that cannot be read is given the benefit.
        return True
    except FileNotFoundError:
        pass
    return False
