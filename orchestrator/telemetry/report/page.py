"""Render the report and write it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from actors.errors import InputError
from orchestrator.telemetry.inspection import view
from orchestrator.telemetry.report import actions, contents
from orchestrator.telemetry.report.runs import is_number, read_runs
from orchestrator.telemetry.report.samples import compare_samples

_DOCTYPE = b"<!doctype html>"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def write_report(folders: Sequence[Path], to: Path | None = None) -> Path:
    """Write the page, by default as `report.html` in the first folder. Runs may be in progress."""
    runs = read_runs(folders)
    page = (
        _environment()
        .get_template("report.html")
        .render(
            runs=runs,
            contents=contents,
            compare_samples=compare_samples,
            actions=actions,
            view=view,
        )
    )

    path = to or runs[0].folder
    if path.is_dir():
        path /= "report.html"
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if _holds_something_else(path):
            raise InputError(f"{path} exists and is not a web page. Choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(page, encoding="utf-8")
        partial.replace(path)  # so that a browser never loads half a page
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place") from error
    return path


def _holds_something_else(path: Path) -> bool:
    if path.suffix in (".html", ".htm") or not path.exists():
        return False
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(64).lstrip()[: len(_DOCTYPE)] not in (b"", _DOCTYPE)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.telemetry.report"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(figure=_figure, duration=_duration)
    return environment


def _printable(value: Any) -> Any:
    """Spell out the characters that a browser would hide or obey."""
    if type(value) is not str:  # Markup, a subclass, is the templates' own output.
        return value
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], value)


def _figure(value: Any) -> str:
    if not is_number(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _duration(seconds: Any) -> str:
    if not is_number(seconds):
        return _figure(seconds)
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
