"""The interface that every kind of rewarder implements."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

from actors.config import WorkersConfig
from actors.errors import RunError
from actors.progress import report_progress
from actors.rewards.columns import missing_columns
from actors.settings import REQUIRED, FromEnvironment, bounded
from actors.types.score import Score
from actors.types.transcript import Row, Transcript

# With int beside float, `on_error: 0` stays as it was written.
Fallback = Literal["fail", "drop"] | float | int
"""What becomes of a sample that has no score: stop, leave it out, or use this number."""


@dataclass(kw_only=True)
class RewarderConfig(WorkersConfig):
    """One term of the reward."""

    kind: str = REQUIRED
    """`model`, `rule`, `http`, `judge`, or a kind that another package adds."""
    weight: float = 1.0
    """The reward is the sum of the scores, each times its weight."""
    normalize: bool = False
    """Subtract the running mean of the scores and divide by their running deviation."""
    clip: list[float] | None = None
    """`[low, high]`: bounds on the score, after `normalize` and before `weight`."""
    where: dict[str, Any] = field(default_factory=dict)
    """Score only rows whose column has this value, or one of these: `{task: [maths, code]}`."""
    on_error: Fallback = "fail"
    """When a sample cannot be scored: `fail`, `drop` it, or use this number as its score."""
    version: int = bounded(0, at_least=0)
    """With another number, the statistics of `normalize` and the choice of the best step begin
    anew. `parley set` raises it when it replaces the rewarder."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not math.isfinite(self.weight):
            yield f"weight: needs a finite number, not {self.weight}"
        if self.clip is not None and not (len(self.clip) == 2 and self.clip[0] < self.clip[1]):
            yield f"clip: needs [low, high] with low below high, not {self.clip}"
        if isinstance(self.on_error, float) and not math.isfinite(self.on_error):
            yield f"on_error: needs fail, drop or a finite number, not {self.on_error}"
        for key, variable in self._secrets().items():
            if not variable.isidentifier():
                # Not quoted, because the usual cause is a pasted secret.
                yield f"{key}: needs the name of an environment variable, not the secret itself"

    def standalone(self) -> Self:
        """For `parley score` and `parley serve`: one worker, and a caller who waits for it."""
        return replace(self, workers=1)

    def secret_variables(self) -> list[str]:
        """The environment variables that the settings ending in `_env` name."""
        return list(self._secrets().values())

    def _secrets(self) -> dict[str, str]:
        keys = (setting.name for setting in fields(self) if setting.name.endswith("_env"))
        return {key: getattr(self, key) for key in keys if getattr(self, key)}


def variable_name(variable: str) -> str:
    """For a message. Some keys are valid names, such as hf_abc, and get given in a name's place."""
    if variable.isupper() and not isinstance(variable, FromEnvironment):
        return f"the environment variable {variable}"
    return "the environment variable that it names"


def scoring_error(role: str, row: Row, reason: str, setting: str = "on_error") -> RunError:
    """What stops a run whose `on_error` is `fail`."""
    choices = "drop or to a number" if role.startswith("rewards.") else "drop"
    return RunError(
        f"{role} could not score {row.name}: {reason}. "
        f"To go on without such scores, set {role}.{setting} to {choices}"
    )


class Rewarder(ABC):
    """One worker of one rewarder. Calls come one at a time, but not always on the same thread."""

    Config: ClassVar[type[RewarderConfig]] = RewarderConfig
    independent: ClassVar[bool] = False
    """No score depends on the rest of its batch, so a server may merge its clients' requests."""

    def __init__(self, name: str, config: RewarderConfig) -> None:
        self.name = name
        self.config = config

    @classmethod
    def check(cls, name: str, config: Any, columns: Collection[str] | None) -> list[str]:
        """Problems that show without weights or network. `columns` are the data's, if known."""
        unset = [
            f"rewards.{name}.{key}: {variable_name(variable)} is not set. "
            "Export it, and give only its name here"
            for key, variable in config._secrets().items()
            if variable.isidentifier() and not os.environ.get(variable, "").strip()
        ]
        return unset + missing_columns(f"rewards.{name}.where", config.where, columns)

    @abstractmethod
    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        """One score for each transcript, in order. Raise only if the run cannot go on."""

    def report_progress(self) -> None:
        """Call it, on any thread, as each piece of a long `score` ends. `timeout` starts anew."""
        report_progress()

    def close(self) -> None:  # noqa: B027 (most kinds hold nothing)
        """Release processes and connections."""
