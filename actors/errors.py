"""Errors that a user reads. Any other exception is a broken invariant, and keeps its traceback."""

from collections.abc import Sequence
from typing import Self


class ParleyError(Exception):
    """A message that names the role or key, what was found, and what to do."""


class InputError(ParleyError):
    """The config or the data is wrong, so trying again cannot help. Exit status 2."""

    @classmethod
    def listing(cls, problems: Sequence[str]) -> Self:
        if len(problems) == 1:
            return cls(problems[0])
        return cls("\n- ".join([f"{len(problems)} problems:", *problems]))


class Damaged(InputError):
    """A checkpoint's files are not what was written."""


class RunError(ParleyError):
    """Something failed while running. Exit status 1."""


class DataLost(RunError):
    """A held value is gone. No weights are harmed, and the samples can be made anew."""

    def __init__(self, message: str = "a node died that held samples") -> None:
        super().__init__(message)
