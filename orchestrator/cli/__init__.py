"""The `parley` command. Each command imports what it needs, so that `--help` is instant."""

import errno
import os
import sys
from typing import Annotated

import typer

from actors.errors import InputError, ParleyError
from orchestrator.cli import jobs, local

app = typer.Typer(
    help="PPO for language models, where any model can play any role.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would show local variables, and so secrets.
)
app.add_typer(local.app)
app.add_typer(jobs.app)

QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"parley {version('parley-rlhf')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print it and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    from orchestrator.telemetry import terminal

    os.environ.update(QUIET | dict(os.environ))
    try:
        app(prog_name="parley")
    except (ParleyError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = ". Make room on the disk, and run the same command" if full else ""
        terminal.say(terminal.console(stderr=True), f"error: {error}{advice}", "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
