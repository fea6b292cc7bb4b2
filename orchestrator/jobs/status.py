"""What is known about a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from orchestrator.telemetry.terminal import clock


@dataclass(frozen=True)
class RoleStatus:
    workers: int
    time_share: float
    """The part of the last step, from 0 to 1, in which the role was working."""


@dataclass(frozen=True)
class Status:
    """Those from `step` to `seconds_left` come from the run, and are empty before and after it."""

    job: str
    state: Literal["pending", "running", "succeeded", "failed", "stopped"]
    """Ray's word. A run that saved and ended on request has `stopped`."""
    message: str = ""
    exit_code: int | None = None
    step: int | None = None
    """The last one that is finished."""
    steps: int | None = None
    reward: float | None = None
    """Mean of the last step."""
    roles: Mapping[str, RoleStatus] = field(default_factory=dict)
    waiting: Sequence[Mapping[str, Any]] = ()
    """Requests to scale or stop that the next step boundary will take up."""
    seconds_left: float | None = None
    """At the pace of the last steps."""
    run_dir: str | None = None
    """If `parley submit` started the job."""
    started: float | None = None
    """In seconds since the epoch."""
    seconds: float | None = None
    """From its start until now, or until its end."""

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")

    def with_progress(self, answer: Mapping[str, Any]) -> Self:
        return replace(
            self,
            step=answer.get("step"),
            steps=answer.get("steps"),
            reward=answer.get("reward"),
            roles={
                name: RoleStatus(role["workers"], role["time_share"])
                for name, role in answer.get("roles", {}).items()
            },
            waiting=tuple(answer.get("waiting", ())),
            seconds_left=answer.get("left"),
        )

    def describe(self) -> str:
        head = f"{self.job}: {self.state}"
        if self.step is not None:
            head += f", step {self.step} of {self.steps}"
        elif self.state == "running":
            head += ", starting up"
        if self.reward is not None:
            head += f", reward {self.reward:.3f}"
        if self.seconds is not None:
            head += f", {clock(self.seconds)} {'in all' if self.ended else 'so far'}"
        if self.seconds_left is not None and not self.ended:
            head += f", {clock(self.seconds_left)} left"
        lines = [head]
        if self.roles:
            width = max(map(len, self.roles))
            lines.append(f"{'role':{width}}  workers  share of time")
            for name, role in self.roles.items():
                lines.append(f"{name:{width}}  {role.workers:7}  {role.time_share:13.0%}")
        for request in self.waiting:
            sizes = " ".join(f"{role}={size}" for role, size in request.get("scale", {}).items())
            lines.append(f"after this step: {'stop' if 'stop' in request else f'scale {sizes}'}")
        if self.state in ("pending", "failed"):
            lines.append(self.message)
        return "\n".join(lines)
