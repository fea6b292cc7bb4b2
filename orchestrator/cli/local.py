"""Commands that do their work in this process."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from actors.errors import InputError
from orchestrator.cli.arguments import Best, Config, Overrides, RunDir
from orchestrator.telemetry import terminal

if TYPE_CHECKING:
    from orchestrator.config.schema import JobConfig

app = typer.Typer()


@app.command()
def train(config: Config, overrides: Overrides = None) -> None:
    """Run PPO. The same command again resumes the run."""
    _launch("train", config, overrides)


@app.command()
def sft(config: Config, overrides: Overrides = None) -> None:
    """Fine-tune a model on demonstrations."""
    _launch("sft", config, overrides)


@app.command()
def rm(config: Config, overrides: Overrides = None) -> None:
    """Train a reward model on preference pairs."""
    _launch("rm", config, overrides)


def _load(stage: str, source: str, overrides: list[str] | None) -> "JobConfig":
    """Call it before importing torch, so that absurd input is refused at once."""
    from orchestrator.config.loader import load
    from orchestrator.config.schema import SupervisedConfig, TrainConfig, schema_of
    from orchestrator.data.loading import refuse_oversized

    config = load(schema_of(stage), source, overrides or ())
    assert isinstance(config, TrainConfig | SupervisedConfig)
    refuse_oversized(config.data, stage)
    return config


def _launch(stage: str, source: str, overrides: list[str] | None) -> None:
    config = _load(stage, source, overrides)

    from orchestrator.launch import launch

    if signal := launch(config):
        raise typer.Exit(128 + signal)


@app.command(name="eval")
def evaluate(
    config: Config,
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option(min=0, help="0 is policy.model. Default: the latest checkpoint, if any."),
    ] = None,
    best: Best = False,
    to: Annotated[
        Path | None, typer.Option(help="A new or empty folder. Default: in RUN_DIR/evaluations.")
    ] = None,
) -> None:
    """Evaluate a model or a checkpoint on data.eval, without training."""
    from actors.settings import REQUIRED
    from orchestrator.config.loader import find, load
    from orchestrator.config.reading import read
    from orchestrator.config.schema import TrainConfig

    overrides = overrides or []
    data = read(TrainConfig, find(config), overrides)[0].get("data")
    if isinstance(data, dict) and data.get("eval") and data.get("train", REQUIRED) == REQUIRED:
        overrides.append("data.train=${data.eval}")  # A config needs one, but it is not read.
    loaded = load(TrainConfig, config, overrides)

    from orchestrator.launch import launch_evaluation

    launch_evaluation(loaded, step, best, to)


@app.command()
def check(
    config: Config,
    overrides: Overrides = None,
    stage: Annotated[str, typer.Option(help="train, sft or rm.")] = "train",
    cluster: Annotated[
        str | None,
        typer.Option(metavar="2x8xH100", help="Plan memory for nodes x GPUs x a kind or size."),
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="2TB", help="With --cluster: each node's own memory.")
    ] = None,
) -> None:
    """Find a config's problems without loading weights, and show the placement."""
    loaded = _load(stage, config, overrides)

    from orchestrator.check import check as check_config
    from orchestrator.check.memory import as_named, plan_memory
    from orchestrator.check.memory_summary import cautions, show_plan
    from orchestrator.check.summary import show, show_colocations
    from orchestrator.plan.hardware import parse_cluster

    if cluster is None and host_memory is not None:
        raise InputError("--host-memory: it describes the nodes of --cluster. Give that too")
    nodes = None if cluster is None else parse_cluster(cluster, host_memory)
    preflight = check_config(loaded, elsewhere=bool(nodes))
    console = terminal.console()
    show(console, preflight)
    if not nodes:
        show_colocations(console, preflight)
    elif preflight.has_shapes:
        with preflight.collecting():
            plan, misfit = plan_memory(preflight, as_named(loaded, nodes), nodes)
            show_plan(console, plan)
            if misfit:
                preflight.add_problems(f"it does not fit {cluster}.\n{misfit}")
            else:
                preflight.warnings += cautions(plan)
    else:
        preflight.add_problems("--cluster: there is no plan until every role's model can be read")
    for warning in preflight.warnings:
        terminal.warn(console, warning)
    if preflight.problems:
        raise InputError.listing(preflight.problems)
    scope = " in what could be checked from here" if nodes and preflight.warnings else ""
    terminal.say(console, f"No problems found{scope}.", "green")


@app.command()
def bridge(
    config: Config,
    text: Annotated[str | None, typer.Option(help="The response to show.")] = None,
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(help="The prompt before it.")] = None,
    row: Annotated[
        int | None, typer.Option(min=1, help="Take the prompt from this row of data.train.")
    ] = None,
    messages: Annotated[
        str | None, typer.Option(help="A JSON file with a conversation to show as an episode.")
    ] = None,
) -> None:
    """Show how a text crosses to each role, token by token."""
    from orchestrator.check.crossing import show_crossing, show_episode
    from orchestrator.config.loader import load
    from orchestrator.config.schema import TrainConfig

    console, loaded = terminal.console(), load(TrainConfig, config, overrides or ())
    if text is not None and messages is None:
        show_crossing(console, loaded, prompt, text, row)
    elif messages is not None and (text, prompt, row) == (None, None, None):
        show_episode(console, loaded, messages)
    else:
        raise InputError("give a response with --text, or else only a conversation with --messages")


@app.command()
def score(
    config: Config,
    file: Annotated[str, typer.Argument(help="Rows with a prompt and a response.")],
    overrides: Overrides = None,
) -> None:
    """Try the rewarders on a file, and print a line of JSON for each row."""
    from orchestrator.config.loader import load
    from orchestrator.config.schema import ScoreConfig
    from orchestrator.rewarding.score import score_file

    loaded = load(ScoreConfig, config, overrides or ())
    score_file(loaded.rewards, file, sys.stdout, loaded.data, loaded.policy)


@app.command()
def serve(
    config: Config,
    overrides: Overrides = None,
    host: Annotated[
        str, typer.Option(help="Beyond loopback, PARLEY_SERVE_TOKEN must be set.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 5000,
) -> None:
    """Offer the rewarders over HTTP."""
    from orchestrator.config.loader import load
    from orchestrator.config.schema import ScoreConfig
    from orchestrator.rewarding.serve import serve as run_server

    loaded = load(ScoreConfig, config, overrides or ())
    run_server(loaded.rewards, host, port, policy=loaded.policy)


@app.command()
def export(
    run_dir: RunDir,
    to: Annotated[str, typer.Option(help="A new or empty folder, or the URI of one.")],
    step: Annotated[int | None, typer.Option(help="Default: the latest checkpoint.")] = None,
    best: Best = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="LoRA: do not merge.")] = False,
    base: Annotated[str | None, typer.Option(help="The initial model, if it has moved.")] = None,
) -> None:
    """Turn a checkpoint into a plain Hugging Face folder. Needs no cluster."""
    from orchestrator.checkpoint.export import export_run

    exported = export_run(run_dir, to, step, best, adapter, base)
    terminal.say(terminal.console(), f"The model of step {exported} is in {to}")


@app.command()
def inspect(
    run_dir: RunDir,
    step: Annotated[int | None, typer.Option(help="Default: the latest.")] = None,
    sample: Annotated[
        int, typer.Option(min=1, help="Among the step's stored ones. 1 has the highest reward.")
    ] = 1,
) -> None:
    """Show one sample action by action: log-probs, KL, value, advantage and scores."""
    from orchestrator.checkpoint.mirror import readable
    from orchestrator.telemetry.folder import INSPECTED
    from orchestrator.telemetry.inspection.view import show_sample

    with readable(run_dir, ["config.yaml", INSPECTED]) as folder:
        show_sample(terminal.console(), folder, step, sample)


@app.command()
def report(
    run_dirs: Annotated[list[str], typer.Argument(metavar="RUN_DIR", help="Folders or URIs.")],
    to: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Default: report.html in RUN_DIR, or here for a URI."),
    ] = None,
) -> None:
    """Write one self-contained page about a run, or about several side by side."""
    from actors.storage.uri import is_uri
    from orchestrator.checkpoint.mirror import readable
    from orchestrator.telemetry.report import write_report

    if to and is_uri(to):
        raise InputError("--to: the report is written to this machine. Give a path")
    to = to or ("./" if is_uri(run_dirs[0]) else None)
    page = Path(to, "report.html" if to.endswith("/") else "") if to else None
    with ExitStack() as stack:
        folders = [stack.enter_context(readable(each)) for each in run_dirs]
        terminal.say(terminal.console(), f"The report is in {write_report(folders, page)}")
