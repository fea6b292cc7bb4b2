"""Settings of a teacher. Light to import: no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from actors.config import FrozenConfig, TextConfig, WorkersConfig
from actors.rewards.address import url_problems
from actors.rewards.endpoint import EndpointConfig
from actors.rewards.rewarder import Fallback
from actors.settings import REQUIRED, bounded

_OF_REWARDERS = ("kind", "normalize", "clip")


@dataclass(kw_only=True)
class TeacherConfig(WorkersConfig, TextConfig):
    """A frozen language model, of any vocabulary, that the policy learns to write like."""

    weight: float = bounded(1.0, above=0)
    """Its credit is added to each action's advantage, times this."""
    where: dict[str, Any] = field(default_factory=dict)
    """Teach only rows whose column has this value, or one of these: `{task: [maths, code]}`."""
    prompt_template: str | None = None
    """Jinja for what it reads in place of the user's text. It gets that text as `prompt`, and
    the row's other columns. Null: it reads what the policy does."""
    discount: float | None = bounded(None, at_least=0, at_most=1)
    """How much each later span of text counts in an action's credit, against the one before.
    Null: 0 with the policy's vocabulary, and else 0.8."""
    charge_odd_splits: bool = True
    """With another vocabulary: charge for tokens that the policy's tokenizer would not choose."""
    on_overflow: Literal["fail", "drop"] = "fail"
    """What happens to a sample whose response does not fit the context."""

    @property
    def writes_own_prompt(self) -> bool:
        """Otherwise, with the policy's vocabulary, it reads the policy's prompt ids."""
        return bool(self.prompt_template or self.template_args) or self.template is not None


@dataclass(kw_only=True)
class LocalTeacherConfig(TeacherConfig, FrozenConfig):
    """A teacher that the run's own workers load."""


@dataclass(kw_only=True)
class ServedTeacherConfig(TeacherConfig, EndpointConfig):
    """A teacher behind a server. Of `model`, only the tokenizer and the config are read."""

    kind: str = "server"
    """Only rewarders have kinds."""
    url: str = REQUIRED
    """The server's base address, such as `http://127.0.0.1:8000/v1`. Null: a local teacher."""
    served_model: str | None = None
    """The name by which the server knows the model. Null: `model`."""
    on_error: Fallback = "fail"
    """When the server gives a sample no log-probs, or no probability: `fail`, or `drop` it."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from url_problems("url", self.url)
        if self.on_error not in ("fail", "drop"):
            yield "on_error: no number can stand in for a teacher's log-probs. Use fail or drop"
        for key in _OF_REWARDERS:
            if getattr(self, key) != getattr(ServedTeacherConfig, key):
                yield f"{key}: it belongs to rewarders. Remove it"


def teacher_class(settings: Any) -> type[TeacherConfig]:
    served = isinstance(settings, dict) and settings.get("url") is not None
    return ServedTeacherConfig if served else LocalTeacherConfig


def without_server(settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """(a local teacher's own settings, the problems with those that are a server's).

    `url: null` sets all of those aside, so that one override makes a served teacher local.
    """
    served = {each.name for each in fields(ServedTeacherConfig)} | {"base_url"}
    served -= {each.name for each in fields(LocalTeacherConfig)}
    own = {key: value for key, value in settings.items() if key not in served}
    advice = dict.fromkeys(_OF_REWARDERS, "it belongs to rewarders. Remove it")
    advice["base_url"] = "a teacher behind a server needs `url`. Rename it"
    usual = "it is for a teacher behind a server, so it needs `url`. Add that, or remove this"
    stray = [key for key, value in settings.items() if key in served and value is not None]
    return own, [] if "url" in settings else [f"{key}: {advice.get(key, usual)}" for key in stray]
