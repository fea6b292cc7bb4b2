"""Environment variables for libraries that can be told in no other way."""

import contextlib
import os
from collections.abc import Iterator

GIVEN_GPUS = "PARLEY_GIVEN_GPUS"
"""How many GPUs the cluster gave this worker."""


@contextlib.contextmanager
def temporarily(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
