"""Text that came from the environment. It may be a secret, so it is never shown or written."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from actors.settings import FromEnvironment

_READS_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env\s*:")


def as_written(text: str) -> str:
    """What OmegaConf resolves to this text."""
    if isinstance(text, FromEnvironment):
        return text.expression
    # Backslashes escape each other only before an interpolation.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def mark(resolved: Any, written: Any) -> Any:
    """The resolved settings, with all text that holds a variable's value marked."""
    return _marked(resolved, written, dict(_readings(resolved, written)))


def _readings(value: Any, written: Any) -> Iterator[tuple[str, str]]:
    """(value, expression) of each text that reads the environment itself."""
    if isinstance(written, dict):
        for key in written:
            yield from _readings(value[key], written[key])
    elif isinstance(written, list):
        for pair in zip(value, written, strict=True):
            yield from _readings(*pair)
    elif isinstance(value, str) and value and _READS_ENVIRONMENT.search(written):
        yield value, written


def _marked(value: Any, written: Any, readings: Mapping[str, str]) -> Any:
    # Where one reference stands for a whole section, it is what was written for each part.
    whole = isinstance(written, str)
    if isinstance(value, dict):
        return {k: _marked(v, written if whole else written[k], readings) for k, v in value.items()}
    if isinstance(value, list):
        return [_marked(v, written if whole else written[i], readings) for i, v in enumerate(value)]
    if not isinstance(value, str) or "${" not in written or not readings:
        return value
    if readings.get(value) == written:
        return FromEnvironment.of(value, written)
    longest_first = sorted(readings, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", value)
    expression = "".join(readings.get(part) or as_written(part) for part in parts)
    return FromEnvironment.of(value, expression) if len(parts) > 1 else value
