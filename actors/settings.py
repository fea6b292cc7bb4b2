"""How a config class declares its settings.

A config class is a keyword-only dataclass. The docstring under each field is its entry in the
config reference. Rules that span fields go in `problems`.
"""

import os.path
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

REQUIRED: Any = "???"
"""The default of a setting that the user must give. It is OmegaConf's mark for a missing value."""


@dataclass(kw_only=True)
class Section:
    """Base of every config class."""

    def problems(self) -> Iterator[str]:
        """Yield "key: what is wrong, and the fix", with the key relative to this section."""
        yield from ()


class FromEnvironment(str):
    """Text that may be a secret. It is quoted and dumped as the `${oc.env:...}` that gave it."""

    expression: str

    @classmethod
    def of(cls, value: str, expression: str) -> Self:
        marked = cls(value)
        marked.expression = expression
        return marked

    def __repr__(self) -> str:
        return repr(self.expression)


def bounded(
    default: float | None,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
) -> Any:
    """A number that the config loader holds to a range."""
    bounds = {"ge": at_least, "gt": above, "le": at_most, "allow_inf_nan": False}
    return field(default=default, metadata={"bounds": bounds})


def home_problem(path: str | None) -> str | None:
    """`~runs/a` is in the home of a user called `runs`, and pathlib raises if there is none."""
    if path and os.path.expanduser(path).startswith("~"):  # noqa: PTH111
        return f"{path!r} is in no user's home. For your own, start it with ~/"
    return None


def local_file(default: str | None) -> Any:
    """A setting that may name a local file, as `path`, `path:name`, or a list of `{path: ...}`.

    Such a file is also looked for beside the config file, and travels with a submitted job.
    """
    return field(default=default, metadata={"local_file": True})
