"""A stored sample as rows of text, for the terminal and for the report."""

import textwrap
from pathlib import Path

from rich.console import Console

from actors.errors import InputError
from orchestrator.telemetry import terminal
from orchestrator.telemetry.inspection import store
from orchestrator.telemetry.inspection.record import Actions, Inspected, Scored

_ENDINGS = {"eos": "finished", "stop": "ended by a stop string", "length": "cut at the limit"}


def summary(sample: Inspected) -> str:
    parts = [f"reward {sample['reward']:.4g}", _ENDINGS.get(sample["finish"], sample["finish"])]
    if len(group := sample["group_rewards"]) > 1:
        parts.append(
            f"its prompt's {len(group)} samples got {min(group):.4g} to {max(group):.4g}, "
            f"mean {sum(group) / len(group):.4g}"
        )
    return "; ".join(parts)


def verdict(scored: Scored) -> str:
    """A rewarder's score, and the numbers that it logged."""
    if scored["score"] is None:
        score = "no score" if scored["reason"] else "does not apply"
    else:
        score = f"score {scored['score']:.4g}, weight {scored['weight']:g}"
    return ", ".join([score, *(f"{key}={value:.4g}" for key, value in scored["logs"].items())])


def action_rows(actions: Actions) -> list[list[str]]:
    """The heading, and then a row for each action, and one for each stretch that is not stored."""
    numbers, positions = actions["numbers"], actions["position"]
    rows = [["#", "action", "version", *numbers]]
    for index, position in enumerate(positions):
        if index and (missing := position - positions[index - 1] - 1):
            rows.append(["", f"[{missing:,} left out]", "", *[""] * len(numbers)])
        text = actions["text"][index]
        shown = f'"{terminal.on_one_line(text)}"' if text else f"<id {actions['id'][index]}>"
        figures = (column[index] for column in numbers.values())
        cells = ("" if figure is None else f"{figure:z.3f}" for figure in figures)
        rows.append([str(position), shown, str(actions["version"][index]), *cells])
    return rows


def show_sample(console: Console, run_dir: Path, step: int | None, number: int) -> None:
    """`number` counts the step's stored samples from 1."""

    def say(text: str, style: str | None = None, indent: int = 0) -> None:
        lines = "\n".join(map(terminal.on_one_line, text.split("\n")))
        terminal.say(console, textwrap.indent(lines, " " * indent), style)

    step, samples = store.read(run_dir, step)
    if number > len(samples):
        raise InputError(
            f"--sample: step {step} has {len(samples)} stored, not {number}. "
            "Raise run.inspected_samples to store more."
        )
    sample = samples[number - 1]
    say(f"Step {step}, sample {number} of {len(samples)}: {sample['row']}", "bold")
    say(summary(sample))
    for name, scored in sample["scores"].items():
        say(f"{name}: {verdict(scored)}", indent=2)
        if scored["reason"]:
            say(scored["reason"], "dim", indent=4)
    for count, turn in enumerate(sample["turns"], 1):
        say(f"\nTurn {count}, reward {turn['reward']:.4g}", "bold")
        for message in turn["observed"]:
            say(f"{message['role']}: {message['content']}", "dim", indent=2)
        console.print()
        terminal.table(console, action_rows(turn["actions"]), text_columns=[1])
    if len(samples) > 1:
        rewards = (f"{n} ({each['reward']:.4g})" for n, each in enumerate(samples, 1))
        say(f"\n--sample chooses among these, by reward: {', '.join(rewards)}")
