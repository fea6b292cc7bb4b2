"""How much a role has done. Light to import: no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    seconds: float = 0.0
    tokens: int = 0
    ideal_seconds: float = 0.0
    """What its arithmetic would take at the peak rate of the worker's devices."""

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.seconds + other.seconds,
            self.tokens + other.tokens,
            self.ideal_seconds + other.ideal_seconds,
        )


class Meter(ABC):
    """A role that runs a model has one, as its `meter`."""

    @abstractmethod
    def take(self) -> Work:
        """What was counted since the last call."""
