"""Commands that talk to a cluster's Jobs API, or to a run that is going on."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated

import typer

from actors.errors import InputError
from orchestrator.cli.arguments import Config, Overrides
from orchestrator.jobs import Client, Status, change_run
from orchestrator.telemetry import terminal

app = typer.Typer()

Job = Annotated[str, typer.Argument(help="The id that `submit` printed.")]
_ADDRESS = typer.Option(
    envvar="RAY_API_SERVER_ADDRESS",
    metavar="URL",
    help="The head node's dashboard, such as http://127.0.0.1:8265.",
)
Address = Annotated[str, _ADDRESS]
AsJson = Annotated[bool, typer.Option("--json", help="A line of JSON for each job, for scripts.")]


@app.command()
def submit(
    config: Config,
    address: Address,
    overrides: Overrides = None,
    wait: Annotated[bool, typer.Option(help="Follow the job, or only print its id.")] = True,
    stage: Annotated[str, typer.Option(help="train, sft or rm.")] = "train",
) -> None:
    """Run on a Ray cluster, as a job. The same command again resumes the run."""
    client, aside = Client(address), terminal.console(stderr=True)
    submission = client.submit(config, overrides or (), stage=stage)  # type: ignore[arg-type]
    for note in submission.notes:
        terminal.say(aside, note)
    for warning in submission.warnings:
        terminal.warn(aside, warning)
    terminal.say(terminal.console(), submission.job)
    if wait:
        _follow(client, submission.job)
        ending = client.wait(submission.job)
        if ending.state == "stopped":
            terminal.say(aside, f"{ending.job} was stopped. Submitting it again resumes the run.")
            raise typer.Exit(1)
        if ending.state != "succeeded":
            reason = ending.message.partition("\n")[0].partition(", last available logs")[0]
            terminal.say(aside, f"error: {ending.job} has {ending.state}: {reason}", "red")
            raise typer.Exit(2 if ending.exit_code == 2 else 1)


@app.command()
def jobs(address: Address, as_json: AsJson = False) -> None:
    """List a cluster's jobs."""
    found, console = Client(address).jobs(), terminal.console()
    if as_json:
        for each in found:
            print(json.dumps(dataclasses.asdict(each)))
    elif found:
        heading = ["job", "state", "started", "time", "run.dir"]
        terminal.table(console, [heading, *map(_row, found)], text_columns=(0, 1, 2, 4))
    else:
        terminal.say(console, "The cluster has no jobs.")


@app.command()
def status(job: Job, address: Address, as_json: AsJson = False) -> None:
    """Show a job's step and reward, and each role's workers and share of time."""
    found = Client(address).status(job)
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        terminal.say(terminal.console(), found.describe())


@app.command()
def logs(
    job: Job,
    address: Address,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until the job ends.")] = False,
) -> None:
    """Print a job's output."""
    if follow:
        _follow(Client(address), job)
    else:
        terminal.say(terminal.console(), Client(address).logs(job).removesuffix("\n"))


@app.command()
def stop(
    job: Job,
    address: Address,
    now: Annotated[bool, typer.Option("--now", help="At once, without saving.")] = False,
) -> None:
    """End a job after its current step, and wait for the checkpoint."""
    found = Client(address).stop(job, now=now)
    if found.step is None:
        terminal.say(terminal.console(), found.describe())
    else:
        text = f"{job} stopped after step {found.step}. Submitting it again resumes the run."
        terminal.say(terminal.console(), text)


@app.command()
def scale(
    job: Job,
    sizes: Annotated[
        list[str], typer.Argument(metavar="ROLE=N...", help="Such as rollout=4 rewards.NAME=2.")
    ],
    address: Address,
) -> None:
    """Change how many workers a job's roles have, at the next step boundary."""
    workers = {}
    for size in sizes:
        role, _, count = size.partition("=")
        if not role or not count.isdecimal() or not int(count):
            raise InputError(f"{size!r} is no size. Write role=N, with N from 1, as in rollout=4")
        workers[role] = int(count)
    terminal.say(terminal.console(), Client(address).scale(job, workers).describe())


@app.command(name="set")
def change(
    run: Annotated[
        str, typer.Argument(metavar="JOB|RUN_DIR", help="A job's id, or the folder of a live run.")
    ],
    overrides: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="Such as policy.lr=5e-7.")
    ],
    address: Annotated[str | None, _ADDRESS] = None,
) -> None:
    """Change a running job's rewarders, learning rates, sampling or length, between two steps."""
    if (folder := Path(run).expanduser()).is_dir():
        done = change_run(folder, overrides)
    elif address and "/" not in run:
        done = Client(address).set(run, overrides)
    else:
        raise InputError(f"there is no folder {run}. Give a run.dir, or a job's id and --address")
    console = terminal.console()
    for warning in done.warnings:
        terminal.warn(terminal.console(stderr=True), warning)
    head = f"From step {done.step + 1} on:" if done.changed else "The run has those values already."
    terminal.say(console, "\n  ".join([head, *done.changed]))


def _row(job: Status) -> list[str]:
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started)) if job.started else ""
    seconds = "" if job.seconds is None else terminal.clock(job.seconds)
    return list(
        map(terminal.on_one_line, [job.job, job.state, started, seconds, job.run_dir or ""])
    )


def _follow(client: Client, job: str) -> None:
    console = terminal.console()
    try:
        for line in client.follow(job):
            terminal.say(console, line)
    except KeyboardInterrupt:
        terminal.say(terminal.console(stderr=True), f"{job} goes on. `parley stop` ends it.")
        raise typer.Exit(130) from None
