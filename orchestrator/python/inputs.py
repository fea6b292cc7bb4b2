"""Functions and data sets as files in the run's folder, so that its config can name them.

A file's name holds a digest of its content. So a call never overwrites what an earlier one relied
on, and the same call again gives the same config.
"""

import base64
import hashlib
import keyword
import os
import re
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from actors.errors import InputError

LIMIT_MIB = 32
"""Of one setting's functions, with all that they refer to."""
_SECRET = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)$")
_SHORTEST_SECRET = 12
_MODULE = '''"""Written by Parley: functions that a Python program passed to it, pickled."""

import sys

if sys.version_info[:2] != {version}:
    raise ImportError("it was pickled by another release of Python. Pass the function again")
sys.path += {folders!r}

[{names}] = __import__("pickle").loads(__import__("base64").b64decode({pickled!r}))
'''


def own_import_path() -> list[str]:
    """The folders that this program imports from, apart from those of Python's installation."""
    standard = sysconfig.get_path("stdlib")
    installed = [standard, *site.getsitepackages(), site.getusersitepackages()]
    folders = (Path(each).absolute() for each in sys.path)
    return [str(f) for f in folders if f.exists() and not any(map(f.is_relative_to, installed))]


class Inputs:
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "inputs"

    def code(self, key: str, functions: Sequence[Any]) -> list[str]:
        """`file.py:name` for each."""
        # Unlike a pickle's bytes, its digest does not depend on the notebook's cell or session.
        from datasets.fingerprint import Hasher

        try:
            pickled = cloudpickle.dumps(functions)
            _require_storable(key, pickled)
            digest = Hasher.hash(functions)
        except InputError:
            raise
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise InputError(
                f"{key}: it runs in another process, and cannot be sent there: {error}. "
                "Create locks, clients and open files inside the function"
            ) from error
        names = _names(functions)
        module = _MODULE.format(
            version=tuple(sys.version_info[:2]),
            folders=own_import_path(),
            names=", ".join(names),
            pickled=base64.b64encode(pickled),
        )
        with self._staging() as staged:
            staged.write_text(module, encoding="utf-8")
            path = staged.replace(self._folder / f"{names[0]}_{digest[:12]}.py")
        return [f"{path}:{name}" for name in names]

    def rows(self, key: str, dataset: Any) -> str:
        with self._staging() as staged:
            try:
                dataset.save_to_disk(staged)
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"{key}: the Dataset cannot be saved: {error} "
                    "If it has a transform, apply that with `map` instead"
                ) from error
            path = self._folder / f"dataset_{_digest_of_rows(staged)[:12]}"
            if not path.exists():
                staged.rename(path)
        return str(path)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        """A path from which a rename makes something appear whole."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=self._folder) as staging:
                yield Path(staging, "staged")
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self._folder}: {error}") from None


def _require_storable(key: str, pickled: bytes) -> None:
    if len(pickled) > LIMIT_MIB * 2**20:
        raise InputError(
            f"{key}: with the variables that it uses, it takes {len(pickled) / 2**20:,.0f} MiB, "
            f"and the limit is {LIMIT_MIB}. Load models and tables inside the function, from files"
        )
    for name, value in os.environ.items():
        if (
            _SECRET.search(name)
            and len(value) >= _SHORTEST_SECRET
            and os.fsencode(value) in pickled
        ):
            raise InputError(
                f"{key}: it holds the value of {name}, and would be stored in the run's folder. "
                f'Read os.environ["{name}"] inside the function'
            )


def _names(functions: Sequence[Any]) -> list[str]:
    """Their own names, where a module can have those."""
    names: list[str] = []
    for function in functions:
        name = getattr(function, "__name__", "")
        name = name if name.isidentifier() and not keyword.iskeyword(name) else "function"
        names.append(f"{name}_{len(names)}" if name in names else name)
    return names


def _digest_of_rows(folder: Path) -> str:
    """The other files hold a fingerprint, which may be random."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.arrow")):
        with path.open("rb") as file:
            digest.update(bytes(path.relative_to(folder)))
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
