"""Parley's Python interface. Whatever is not named here is internal, and may change."""

from actors.bridge.transcript import Row, Transcript
from actors.errors import InputError, ParleyError, RunError
from actors.rewards import Rewarder, RewarderConfig, Score

__all__ = [
    "InputError",
    "ParleyError",
    "Rewarder",
    "RewarderConfig",
    "Row",
    "RunError",
    "Score",
    "Transcript",
]
