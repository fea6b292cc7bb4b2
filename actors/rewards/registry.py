"""Finds the class behind a `kind`, importing that kind alone."""

import difflib
import importlib
import pkgutil
from importlib.metadata import EntryPoint, entry_points

from actors.errors import InputError
from actors.rewards import kinds
from actors.rewards.rewarder import Rewarder

ENTRY_POINTS = "parley.rewarders"


def rewarder_class(kind: str) -> type[Rewarder]:
    """The built-in kind of this name, or else the one that an installed package declares."""
    built_in = [module.name for module in pkgutil.iter_modules(kinds.__path__)]
    if kind in built_in:
        return _built_in(kind)
    plugins = entry_points(group=ENTRY_POINTS)
    if kind in plugins.names:
        return _plugin(plugins[kind])
    known = sorted({*built_in, *plugins.names})
    close = difflib.get_close_matches(str(kind), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"there is no rewarder kind {kind!r}.{guess} The kinds are {', '.join(known)}")


def _built_in(kind: str) -> type[Rewarder]:
    module = importlib.import_module(f"{kinds.__name__}.{kind}")
    (found,) = (
        member
        for member in vars(module).values()
        if isinstance(member, type)
        and issubclass(member, Rewarder)
        and member.__module__ == module.__name__
    )
    return found


def _plugin(point: EntryPoint) -> type[Rewarder]:
    origin = f"the rewarder kind {point.name!r} comes from {point.value}"
    try:
        found = point.load()
    except Exception as error:
        raise InputError(f"{origin}, which failed to import: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Rewarder)):
        raise InputError(f"{origin}, which must be a subclass of parley.Rewarder")
    return found
