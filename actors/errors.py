"""Errors that a user reads. Any other exception is a broken invariant, and keeps its traceback."""


class ParleyError(Exception):
    """A message that names the role or key, what was found, and what to do."""


class InputError(ParleyError):
    """The config or the data is wrong, so trying again cannot help. Exit status 2."""


class RunError(ParleyError):
    """Something failed while running. Exit status 1."""
