"""`parley check`'s account of the roles and their placement."""

import textwrap
from collections.abc import Mapping

from rich.console import Console
from rich.table import Table

from actors.bridge.vocabulary import NO_LIMIT
from orchestrator.check.preflight import Preflight, RolePreflight
from orchestrator.config.schema import TrainConfig
from orchestrator.plan.placement import colocations
from orchestrator.stages.passing import what_passes
from orchestrator.telemetry.terminal import say


def show(console: Console, preflight: Preflight) -> None:
    if preflight.roles:
        _show_roles(console, preflight.roles)
    for key, rows in (("data.train", preflight.train), ("held out", preflight.held_out)):
        if rows:
            say(console, f"{key}: {len(rows):,} row{'s' * (len(rows) > 1)}")
    for note in preflight.notes:
        say(console, note)
    config = preflight.config
    if preflight.held_out and isinstance(config, TrainConfig) and (rule := what_passes(config)):
        say(console, rule)


def show_colocations(console: Console, preflight: Preflight) -> None:
    roles = preflight.config.roles()
    workers = {role: config.workers for role, config in roles.items()}
    say(console, "\nPlacement on a cluster with GPUs:")
    for colocation in colocations(roles, cluster_has_gpus=True):
        turns = ", taking turns" if colocation.shares_gpus else ""
        line = f"  {colocation.describe(colocation.slots(workers))}{turns}"
        say(console, textwrap.fill(line, console.width, subsequent_indent="    "))
    say(console, "Without GPUs, roles that reserve no cpus take turns with all cores.")
    say(console, "For each GPU's memory, name a cluster, as in --cluster 2x8xH100.")


def _show_roles(console: Console, roles: Mapping[str, RolePreflight]) -> None:
    # Names of models are too long to share 80 columns with the figures.
    width = max(map(len, roles))
    for role, found in roles.items():
        revision = f" at {found.config.revision}" if found.config.revision else ""
        say(console, f"{role:{width}}  {found.config.model}{revision}")
    rows = [_figures(role, found) for role, found in roles.items()]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        is_text = heading in ("role", "crosses")
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*(row[heading] for heading in headings))
    console.print()
    console.print(table)
    console.print()


def _rounded(count: int) -> str:
    size, unit = next(
        (s, u) for s, u in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if count >= s
    )
    return f"{count / size:.1f}{unit}"


def _figures(role: str, found: RolePreflight) -> dict[str, str]:
    context = found.vocabulary.context
    return {
        "role": role,
        "crosses": found.crossing,
        "vocabulary": f"{found.vocabulary.size:,}",
        "context": "no limit" if context == NO_LIMIT else f"{context:,}",
        "longest prompt": f"{found.longest_prompt:,}" if found.longest_prompt else "",
        "parameters": _rounded(found.shape.parameters) if found.shape else "",
    }
