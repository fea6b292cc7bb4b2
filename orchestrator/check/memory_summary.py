"""What `parley check --cluster` prints: who sits where, the peaks, and the chosen sizes."""

import textwrap
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby

from rich.console import Console
from rich.table import Table

from orchestrator.plan.fitting import MemoryPlan
from orchestrator.plan.host import BACKUP_SHARE
from orchestrator.plan.layout import Device
from orchestrator.plan.memory import GIB, PHASES, Parts, Phase
from orchestrator.plan.placement import Node
from orchestrator.telemetry.terminal import say

_TIGHT = 0.95


def show_plan(console: Console, plan: MemoryPlan) -> None:
    used = {phase for d in plan.devices for r in d.tenants for phase in plan.footprint(r, d).phases}
    # Without an engine, only an evaluation scores, and that takes less than training.
    phases = [p for p in PHASES if p in used and (p != "score" or "generate" in used)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Peak GiB", overflow="fold")
    for heading in (*phases, "has"):
        table.add_column(heading, justify="right")
    say(console, "\nPlacement:")
    for name, node in _alike_nodes(plan):
        for place, device in _alike_devices(plan, node):
            tenants = (f"{n} x {role}" if n > 1 else role for role, n in device.tenants.items())
            turns = ", taking turns" if device.takes_turns else ""
            _wrapped(console, f"{name}, {place}: {' + '.join(tenants)}{turns}")
            if device.index is not None:
                peaks = (_total(plan.peak(device, phase)[1]) for phase in phases)
                size = device.fraction * node.gpu_memory / GIB
                table.add_row(f"{name}, {place}", *peaks, f"{size:.1f}")
        has = f"{node.free['memory'] / GIB:.1f}" if "memory" in node.free else ""
        table.add_row(f"{name}, host", *(_total(plan.host_peak(node, p)) for p in phases), has)
    console.print()
    console.print(table)
    _show_host(console, plan)
    say(console, "\nEach worker at its peak, in GiB, and the sizes that it gets:")
    for role in plan.workloads:
        device = next(each for each in plan.devices if role in each.tenants)
        phase, parts = _busiest(plan.footprint(role, device).phases)
        _wrapped(console, f"{role}, to {phase}: {_listed(parts)}")
        if sizes := plan.sizes.get(role):
            _wrapped(console, "  " + " ".join(f"{key}={value}" for key, value in sizes.items()))


def _show_host(console: Console, plan: MemoryPlan) -> None:
    peaks = (plan.host_peak(node, phase) for node in plan.nodes for phase in PHASES)
    parts = max(peaks, key=lambda each: sum(each.values()))
    backups = max(sum(each.backups for each in plan.workers_on(node)) for node in plan.nodes)
    if sum(parts.values()) < GIB and backups < BACKUP_SHARE * GIB:
        say(console, "\nA node needs less than 1 GiB of host memory for tensors.")
        return
    say(console, f"\nA node needs more than {sum(parts.values()) / GIB:.0f} GiB of host memory:")
    _wrapped(console, _listed(parts) or "none for tensors")
    memory = min(node.free.get("memory", 0) for node in plan.nodes)
    if plan.host_use.in_memory == "auto" and backups > BACKUP_SHARE * memory:
        _wrapped(
            console,
            f"In-memory checkpoints take {backups / GIB:.1f} more, and are off on nodes of less "
            f"than {backups / BACKUP_SHARE / GIB:.0f}.",
        )


def cautions(plan: MemoryPlan) -> Iterator[str]:
    """What to know before renting the cluster, about a plan that fits."""
    gpus = [device for device in plan.devices if device.index is not None]
    tight = {
        role
        for device in gpus
        for roles, parts in (plan.peak(device, phase) for phase in PHASES)
        if sum(parts.values()) > _TIGHT * device.fraction * device.node.gpu_memory
        for role in roles
    }
    if tight:
        yield (
            f"{' + '.join(sorted(tight))}: the peak is over {_TIGHT:.0%} of the GPU, which is "
            "within the estimate's error, so it may not fit"
        )
    for role, workload in plan.workloads.items():
        on_nodes = Counter(each.node.id for each in gpus if role in each.tenants)
        if any(workers % workload.shards for workers in on_nodes.values()):
            yield (
                f"{role}: {workload.shards} workers that split a sequence would be on different "
                "nodes, and every layer would wait for the network. Let sequence_parallel divide "
                f"its workers on each node, which are {', '.join(map(str, on_nodes.values()))}"
            )
    total = int(sum(node.free["GPU"] for node in plan.nodes))
    if idle := total - len({(device.node.id, device.index) for device in gpus}):
        yield f"{idle} of the {total} GPUs would be idle. Raise a role's workers to use them"


def _busiest(phases: dict[Phase, Parts]) -> tuple[Phase, Parts]:
    own: Phase = next(each for each in ("train", "generate", "score") if each in phases)
    return own, phases[own]


def _alike_nodes(plan: MemoryPlan) -> Iterator[tuple[str, Node]]:
    """A name for each run of nodes that hold the same, and the first of them."""

    def contents(entry: tuple[int, Node]) -> list[Hashable]:
        return [(d.index, _contents(d)) for d in plan.devices if d.node is entry[1]]

    for held, entries in groupby(enumerate(plan.nodes, 1), contents):
        numbers, nodes = zip(*entries, strict=True)
        if held:
            yield _span("node", numbers), nodes[0]


def _alike_devices(plan: MemoryPlan, node: Node) -> Iterator[tuple[str, Device]]:
    own = (each for each in plan.devices if each.node is node)
    for _, alike in groupby(sorted(own, key=lambda d: (d.index is None, d.index)), _contents):
        first, *_ = devices = list(alike)
        if first.index is None:
            yield "CPU", first
        else:
            part = f"{first.fraction:g} of " if first.fraction < 1 else ""
            yield part + _span("GPU", [each.index or 0 for each in devices]), first


def _contents(device: Device) -> Hashable:
    return *device.tenants.items(), device.fraction, device.index is None


def _span(noun: str, numbers: Iterable[int]) -> str:
    first, *_, last = (ordered := sorted(numbers)) * (2 if len(ordered) == 1 else 1)
    return f"{noun} {first}" if first == last else f"{noun}s {first}-{last}"


def _listed(parts: Parts) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)


def _total(parts: Parts) -> str:
    return f"{sum(parts.values()) / GIB:.1f}"


def _wrapped(console: Console, line: str) -> None:
    say(console, textwrap.fill(f"  {line}", console.width, subsequent_indent="    "))
