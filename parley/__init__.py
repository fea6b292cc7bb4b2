"""Parley's Python interface. Whatever is not named here is internal, and may change."""

from actors.errors import InputError, ParleyError, RunError
from actors.rewards import Rewarder, RewarderConfig, Score
from actors.training.loss_input import LossInput
from actors.types.transcript import Row, Transcript
from orchestrator.algorithm.advantages.own import AdvantageInput
from orchestrator.jobs import Changed, Client, RoleStatus, Status, Submission
from orchestrator.python import RunResult, rm, sft, train

__all__ = [
    "AdvantageInput",
    "Changed",
    "Client",
    "InputError",
    "LossInput",
    "ParleyError",
    "Rewarder",
    "RewarderConfig",
    "RoleStatus",
    "Row",
    "RunError",
    "RunResult",
    "Score",
    "Status",
    "Submission",
    "Transcript",
    "rm",
    "sft",
    "train",
]
