"""Choose the samples that the report shows action by action, and shade their text."""

from pathlib import Path

from actors.errors import InputError
from orchestrator.telemetry.inspection import store
from orchestrator.telemetry.inspection.record import Actions, Inspected

_DEEPEST = 50  # Percent. Text on more colour than this is hard to read.


def best_and_worst(folder: Path) -> tuple[int, list[Inspected], str]:
    """(the latest stored step, those samples of it, why there are none)"""
    try:
        step, samples = store.read(folder)
    except InputError as reason:
        return 0, [], str(reason).replace(str(folder), folder.name)  # A page gets passed on.
    return step, samples[:1] + samples[1:][-1:], ""


def shaded(actions: Actions, sample: Inspected) -> list[tuple[str, int]]:
    """Each action's text, with its advantage on a scale that ends at the sample's largest."""
    turns = (turn["actions"]["numbers"]["advantage"] for turn in sample["turns"])
    largest = max((abs(each or 0) for advantages in turns for each in advantages), default=0)
    pieces, positions = [], actions["position"]
    for index, advantage in enumerate(actions["numbers"]["advantage"]):
        if index and positions[index] - positions[index - 1] > 1:
            pieces.append((" […] ", 0))
        # The floor keeps an advantage that is only rounding noise from showing as a colour.
        shade = round(_DEEPEST * (advantage or 0) / max(largest, 1e-3))
        pieces.append((actions["text"][index], shade))
    return pieces
