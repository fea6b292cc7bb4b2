"""Parley's Python interface. Whatever is not named here is internal, and may change."""

from actors.errors import InputError, ParleyError, RunError
from actors.rewards import Rewarder, RewarderConfig, Score
from actors.types.transcript import Row, Transcript
from orchestrator.jobs import Client, RoleStatus, Status, Submission

__all__ = [
    "Client",
    "InputError",
    "ParleyError",
    "Rewarder",
    "RewarderConfig",
    "RoleStatus",
    "Row",
    "RunError",
    "Score",
    "Status",
    "Submission",
    "Transcript",
]
