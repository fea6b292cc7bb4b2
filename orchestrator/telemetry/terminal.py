"""What the user sees. Text from users and models is shown, and never interpreted."""

import errno
import os
import re
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WIDEST = 40  # A longer cell pushes its own row out, and not all the others.
_HEADLINES = {
    "reward/mean": "reward",
    "kl": "KL",
    "teacher_kl": "teacher KL",
    "loss": "loss",
    "accuracy": "accuracy",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A run outlives the reader of its output."""
        self.quiet = True
        _discard(self.file.fileno())

    def _check_buffer(self) -> None:
        """It outlives its terminal too. rich writes only here, and has no hook for this error."""
        try:
            super()._check_buffer()
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            self.on_broken_pipe()


def leave_closed_terminal() -> None:
    """Discard what libraries write to it, since failing to would also change the exit status."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            _discard(descriptor)


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def console(stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(to: Console, text: str, style: str | None = None) -> None:
    to.print(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), style=style, soft_wrap=True)


def on_one_line(text: str) -> str:
    """With line breaks, and all else that does not print, spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(to: Console, rows: Sequence[Sequence[str]], text_columns: Container[int] = (0,)) -> None:
    """The first row is the heading. Unlike rich's tables, it never cuts a figure to fit."""
    widths = [min(max(map(cell_len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (
            cell + gap if column in text_columns else gap + cell
            for column, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        say(to, "  ".join(cells).rstrip(), None if number else "bold")


def warn(to: Console, text: str) -> None:
    say(to, f"warning: {text}", "yellow")


def last_words(text: str) -> None:
    """An error and then silence, from a process that cannot take its progress bar down."""
    if (screen := console()).is_terminal:
        screen.line()
        screen.show_cursor()
    say(console(stderr=True), text, "red")
    for descriptor in (1, 2):
        _discard(descriptor)


def clock(seconds: float) -> str:
    """4:05, or 27:04:05."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


class Pace:
    """Of the last steps: enough of them to hold a usual share of evaluations and checkpoints."""

    def __init__(self) -> None:
        self.steps: deque[float] = deque(maxlen=20)
        """In seconds."""

    def seconds_for(self, steps: int) -> float | None:
        return steps * sum(self.steps) / len(self.steps) if self.steps else None


class StepBar:
    """A progress bar on a terminal, and a line for each step anywhere else."""

    def __init__(self, to: Console, steps: int, live: bool = True) -> None:
        """A bar that is `live` would draw over a debugger's prompt."""
        self._console = to
        self._live = live and to.is_terminal
        self._steps = steps
        self.pace = Pace()
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            console=to,
            disable=not self._live,
            refresh_per_second=1,
            speed_estimate_period=3600,
        )
        self._task = self._progress.add_task("starting workers", total=steps)

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._progress:
            yield

    def rewind(self, step: int) -> None:
        self._progress.reset(self._task, completed=step)

    def extend(self, steps: int) -> None:
        self._steps = steps
        self._progress.update(self._task, total=steps)

    def advance(self, step: int, metrics: Mapping[str, float | None]) -> None:
        shown = ((label, metrics.get(key)) for key, label in _HEADLINES.items())
        text = "  ".join(f"{label} {value:.3f}" for label, value in shown if value is not None)
        self._progress.update(self._task, completed=step, description=text)
        self.pace.steps.append(seconds := metrics["time/step"] or 0.0)
        if not self._live:
            timing = (
                f"{seconds:.1f} s, {clock(self.pace.seconds_for(self._steps - step) or 0)} left"
            )
            say(self._console, f"step {step}/{self._steps}  {text}  ({timing})")
