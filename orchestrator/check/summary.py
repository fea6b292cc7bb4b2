"""`parley check`'s account of the roles and their placement."""

from rich.console import Console
from rich.table import Table

from actors.bridge.vocabulary import NO_LIMIT
from orchestrator.check.findings import Findings
from orchestrator.cluster.plan import pools
from orchestrator.terminal import say


def show(console: Console, findings: Findings) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("role", "model", "crosses"):
        table.add_column(heading, overflow="fold")
    for heading in ("vocabulary", "context", "longest\nprompt", "GiB a\nworker"):
        table.add_column(heading, justify="right")
    for role, found in findings.roles.items():
        context = found.vocabulary.context
        table.add_row(
            role,
            found.model,
            found.crossing,
            f"{found.vocabulary.size:,}",
            "no limit" if context == NO_LIMIT else f"{context:,}",
            f"{found.longest_prompt:,}" if found.longest_prompt else "",
            f"{found.gib:.1f}",
        )
    console.print(table)
    say(console, "Memory is a rough estimate. An engine holds the policy's weights and a cache.")
    for key, rows in (("data.train", findings.train), ("held out", findings.held_out)):
        if rows:
            say(console, f"{key}: {len(rows):,} rows")

    roles = findings.config.roles()
    workers = {role: config.workers for role, config in roles.items()}
    say(console, "\nPlacement on a cluster with GPUs:")
    for pool in pools(roles, cluster_has_gpus=True):
        turns = ", taking turns" if pool.shares_gpus else ""
        say(console, f"  {pool.describe(pool.slots(workers))}{turns}")
    say(console, "Without GPUs, roles that reserve no cpus take turns with all cores.")
