"""Summing up what the ranks of a trainer report."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

from actors.bridge import Floats
from actors.types.batches import Update


@dataclass(frozen=True)
class Trained:
    metrics: Mapping[str, float] = field(default_factory=dict)
    outputs: Sequence[Floats] = ()
    """For each example, from the first forward pass that saw it."""

    def named(self, prefix: str, **more: float) -> Self:
        return replace(self, metrics={prefix + k: v for k, v in {**self.metrics, **more}.items()})


def combine(steps: Sequence[Sequence[Update]]) -> dict[str, float]:
    """From each rank's account of each optimizer step, to means over the steps."""
    metrics: defaultdict[str, float] = defaultdict(float)
    for update in (update for ranks in steps for update in ranks):
        for name, part in update.sums.items():
            metrics[name] += part / len(steps)
    norms = [ranks[0].grad_norm for ranks in steps if math.isfinite(ranks[0].grad_norm)]
    if norms:
        metrics["grad_norm"] = fmean(norms)
    if len(norms) < len(steps):
        metrics["skipped_updates"] = len(steps) - len(norms)
    return dict(metrics)
