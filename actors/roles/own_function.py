"""A loss or an advantage estimator from the user's file. Light to import: no torch."""

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from actors.errors import InputError, RunError
from actors.rewards.rules import source

_PARLEY = Path(__file__).parents[1]
_SIGNALLED = 128  # A signal ends the driver with SystemExit(128 + its number).


class OwnFunction:
    """Whatever goes wrong in it becomes one line, which names the setting and the place."""

    def __init__(self, key: str, reference: str, arguments: Mapping[str, Any]) -> None:
        self._key = key
        self._place = reference.rpartition(":")[0]
        self._name = Path(reference).name
        self._arguments = arguments
        try:
            self._function = source.load(reference)
        except (Exception, SystemExit) as error:
            raise InputError(f"{key}: cannot load {self._name}: {self.describe(error)}") from None

    def __call__(self, given: object, about: str) -> Any:
        """`about` is how an error refers to what was given."""
        try:
            return self._function(given, **self._arguments)
        except (Exception, SystemExit) as error:
            raise self.failure(about, f"raised {self.describe(error)}") from error

    def failure(self, about: str, problem: str) -> RunError:
        return RunError(f"{self._key}: for {about}, {self._name} {problem}")

    def describe(self, error: BaseException) -> str:
        """With its innermost line in the user's file. Raises it again if it is not their fault."""
        status = error.code if isinstance(error, SystemExit) else None
        if isinstance(status, int) and status > _SIGNALLED:
            raise error
        frames = traceback.extract_tb(error.__traceback__)
        file = Path(self._place).resolve()
        theirs = [frame for frame in frames if Path(frame.filename) == file] or [
            frame for frame in frames if not Path(frame.filename).is_relative_to(_PARLEY)
        ]
        place = f" at {Path(theirs[-1].filename).name}:{theirs[-1].lineno}" if theirs else ""
        return f"{type(error).__name__}{place}: {repr(str(error))[1:-1]:.500}"
