"""What the runner needs from PPO, SFT or reward training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from actors.types.sample import Sample
from orchestrator.checkpoint.best import Evaluation
from orchestrator.clients.rewarder import RewarderClient
from orchestrator.clients.trainer import TrainerClient
from orchestrator.telemetry.inspection.record import Inspected


@dataclass(frozen=True)
class StepResult:
    metrics: Mapping[str, float]
    samples: Sequence[Mapping[str, Any]] = ()
    trained: Sequence[Sample] = ()
    inspected: Sequence[Inspected] = ()


class Stage(Protocol):
    @property
    def trainers(self) -> Sequence[TrainerClient[Any, Any]]:
        """First the one whose model the stage is run for."""

    @property
    def evaluates(self) -> bool:
        """It has held-out rows."""

    @property
    def done(self) -> str | None:
        """Why the run should end before its last step."""

    async def step(self, step: int) -> StepResult:
        """One that fails leaves `state` as it was."""

    async def evaluate(self, step: int) -> Evaluation: ...

    async def state(self) -> dict[str, Any]:
        """Everything apart from the trainers that the next step depends on.

        It is JSON, but for any samples `in_flight`. It is taken after every step, so it is cheap.
        """

    async def calibration(self) -> dict[str, Any]:
        """What an export needs measured on the present weights. It joins a checkpoint's state."""

    async def reconfigure(self, config: Any, rewarders: Mapping[str, RewarderClient]) -> None:
        """Between two steps, take these settings and new rewarders: all, or on failure none."""

    def abandon(self) -> None:
        """Drop all work under way."""

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        """Go back to the end of that step. An empty state is the start of the run."""
