"""`inspect.jsonl`, which has a line for each step and stays below a fixed size."""

import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from actors.errors import InputError
from orchestrator.telemetry.folder import INSPECTED, RunFolder
from orchestrator.telemetry.inspection.record import Inspected
from orchestrator.telemetry.records import Stepped, describe_damage, parse
from orchestrator.telemetry.terminal import console, warn

MOST_BYTES = 32 << 20
_STEP = re.compile(rb'\{"step": (\d{1,15})')


class _Line(Stepped):
    samples: list[Inspected]


_LINE = TypeAdapter(_Line)


def keep(
    folder: RunFolder, step: int, samples: Sequence[Inspected], most_bytes: int = MOST_BYTES
) -> None:
    if not samples:
        return
    folder.append(INSPECTED, [{"step": step, "samples": samples}])
    path = folder.path / INSPECTED
    if path.stat().st_size > most_bytes:
        lines = path.read_bytes().splitlines(keepends=True)
        while len(lines) > 2 and sum(map(len, lines)) > most_bytes * 3 / 4:
            lines = _thinned(lines)
        folder.write(INSPECTED, b"".join(lines).decode(errors="replace"))


def _thinned(lines: list[bytes]) -> list[bytes]:
    """The newest quarter stays, and every second of the others, the very first included."""
    older = len(lines) - max(len(lines) // 4, 1)
    return lines[:older:2] + lines[older:]


def read(run_dir: Path, step: int | None = None) -> tuple[int, list[Inspected]]:
    """The samples of that step, or of the latest one. The run may be writing."""
    path = run_dir / INSPECTED
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    starts = [line.endswith(b"\n") and _STEP.match(line) for line in lines]
    stored = {int(start[1]): start.string for start in starts if start}
    if damaged := [number for number, start in enumerate(starts, 1) if not start]:
        warn(console(stderr=True), describe_damage(path, damaged))
    if not stored:
        raise InputError(_why_none(run_dir))
    step = max(stored) if step is None else step
    if step not in stored:
        nearest = sorted(sorted(stored, key=lambda each: abs(each - step))[:4])
        raise InputError(
            f"--step: no sample of step {step} is stored. The nearest steps that have some are "
            f"{', '.join(map(str, nearest))}."
        )
    if (line := parse(stored[step], _LINE)) is None:
        raise InputError(f"{path}: the line of step {step} is damaged. Choose another with --step.")
    return step, line["samples"]


def _why_none(run_dir: Path) -> str:
    config = run_dir / "config.yaml"
    if not config.is_file():
        return f"{run_dir} has no config.yaml. Give the folder that run.dir names."
    if b"inspected_samples:" not in config.read_bytes():
        return (
            f"{run_dir} is from a Parley that stored no actions, so it has no {INSPECTED}. "
            "The steps that it trains from now on will have them."
        )
    return (
        f"{run_dir} has no samples in {INSPECTED}. A step of `parley train` stores them once it "
        "has trained, unless run.inspected_samples is 0."
    )
