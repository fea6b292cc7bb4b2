"""What the runner needs from PPO, SFT or reward training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Outcome:
    metrics: Mapping[str, float]
    samples: Sequence[Mapping[str, Any]] = ()


class Stage(Protocol):
    @property
    def done(self) -> str | None:
        """Why the run should end before its last step."""

    async def step(self, step: int) -> Outcome: ...

    async def evaluate(self, step: int) -> tuple[float, Mapping[str, float]]:
        """A merit, where higher is better, and the metrics."""

    async def state(self) -> dict[str, Any]:
        """Everything apart from the trainers that the next step depends on, as JSON."""

    def restore(self, state: Mapping[str, Any]) -> None:
        """Drop all work under way. An empty state is the start of the run."""
