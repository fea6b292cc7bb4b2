"""A user's class, written for Parley's interface or for GEM's, OpenRLHF's or TRL's."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from actors.bridge.messages import as_text, with_calls_as_text
from actors.environments.config import EnvironmentConfig
from actors.environments.users import openrlhf
from actors.environments.users.code import (
    Code,
    as_reward,
    call_with,
    explaining_arguments,
    seed_globals,
)
from actors.environments.users.functions import Result, schemas_of, use
from actors.environments.users.prompts import question, with_question
from actors.rewards.columns import label
from actors.rewards.rules import source
from actors.rewards.rules.signatures import ResultError
from actors.types.episode import Ending
from actors.types.score import as_number
from actors.types.transcript import Message, Prompt, Row, Tools

_NO_TOOLS = ("reset", "get_reward", "close")


class Opening(NamedTuple):
    prompt: Prompt
    has_tools: bool
    """The policy calls the instance's methods, and there is no `step`."""


class Step(NamedTuple):
    observation: str
    reward: float
    ending: Ending | None


class Game(Code):
    def __init__(self, config: EnvironmentConfig) -> None:
        super().__init__(config)
        openrlhf.stand_in_for_package()
        self._factory = source.load(str(config.factory))
        self._instance: Any = None
        self._signature = ""
        self._states: dict[str, Any] = {}
        """What OpenRLHF's `step` gets beside the action."""

    def reset(self, row: Row, seed: int) -> Opening:
        seed_globals(seed)
        with explaining_arguments(self._factory, "Set environment.args"):
            self._instance = self._make()
        self.closing = getattr(self._instance, "close", None)
        given = self.config.signature
        self._signature = _signature_of(self._instance) if given == "auto" else given
        text = (
            self._reset_openrlhf(row) if self._signature == "openrlhf" else self._reset(row, seed)
        )
        return Opening(with_question(row.prompt, text), self._signature == "trl")

    def step(self, action: Message) -> Step:
        if self._signature == "openrlhf":
            return self._step_openrlhf(as_text(action))
        match self.settle(self._instance.step(with_calls_as_text(action)["content"])):
            case (observation, reward, done):
                order = "The order is (observation, reward, done)"
                ending: Ending | None = "done" if _flag(done, "done", order, reward) else None
                text = _text(observation, "step")
            case (observation, reward, terminated, truncated, info):
                order = "The order is (observation, reward, terminated, truncated, info)"
                over = _flag(terminated, "terminated", order, reward)
                cut = _flag(truncated, "truncated", order)
                ending = "done" if over else "max_turns" if cut else None
                text = _framed(_text(observation, "step"), info)
            case other:
                raise ResultError(f"step gave {other!r:.200}, not (observation, reward, done)")
        return Step(text, as_reward(reward, "step"), ending)

    def schemas(self) -> Tools:
        try:
            return schemas_of(self._tools().values())
        except ResultError as error:
            if self.config.signature == "trl":
                why = "environment.signature is trl"
            elif hasattr(self._instance, "step"):
                why = "it has get_reward (set environment.signature to parley to use its step)"
            else:
                why = "it has no method named step"
            raise ResultError(
                f"{type(self._instance).__name__} is read as a class for TRL, whose public "
                f"methods are tools, because {why}. {error}"
            ) from None

    def tool(self, name: str, arguments: Mapping[str, Any]) -> Result:
        return use(self, self._tools()[name], arguments)

    def get_reward(self) -> float | None:
        if not hasattr(self._instance, "get_reward"):
            return None
        return as_reward(self.settle(self._instance.get_reward()), "get_reward")

    def _make(self) -> Any:
        async def in_the_loop() -> Any:  # Where an async class may open its sessions.
            return self._factory(**self.config.args)

        methods = (getattr(self._factory, name, None) for name in ("reset", "step"))
        if any(map(inspect.iscoroutinefunction, methods)):
            return self.settle(in_the_loop())
        return self.settle(self._factory(**self.config.args))

    def _reset(self, row: Row, seed: int) -> str:
        offered = {
            "parley": {**row.columns, "seed": seed},
            "gem": {"seed": seed},
            "trl": {**row.columns, "prompt": row.given_prompt},
        }[self._signature]
        if_named = {"seed": seed, "prompt": row.given_prompt}
        match self.settle(call_with(self._instance.reset, offered, if_named)):
            case (observation, Mapping() as info):  # A whole prompt, and no addition to one.
                opening = _framed(_text(observation, "reset"), info)
                return "\n\n".join(filter(None, [question(row.prompt), opening]))
            case addition:
                return question(row.prompt) + _text(addition, "reset")

    def _reset_openrlhf(self, row: Row) -> str:
        text, expected = question(row.prompt), label(row, self.config.label_key, "")
        if reset := getattr(self._instance, "reset", None):
            result = self.settle(reset({"observation": text, "prompt": text, "label": expected}))
            shown = _text(_entry(result, "observation", "reset"), "reset")
            text = text if shown == text else openrlhf.without_markup(shown)
        self._states = {"observation_text": text, "label": expected, "sampling_params": None}
        return text

    def _step_openrlhf(self, action: str) -> Step:
        result = self.settle(self._instance.step(self._states | {"action_text": action}))
        feedback = _text(_entry(result, "environment_feedback", "step"), "step")
        self._states["observation_text"] += action + feedback
        reward = as_reward(_entry(result, "rewards", "step"), "step")
        done = _flag(_entry(result, "done", "step"), "done", "It says whether the episode is over")
        return Step(openrlhf.without_markup(feedback), reward, "done" if done else None)

    def _tools(self) -> dict[str, Callable[..., Any]]:
        names = (name for name, _ in inspect.getmembers(type(self._instance), inspect.isfunction))
        public = (name for name in names if name[0] != "_" and name not in _NO_TOOLS)
        return {name: getattr(self._instance, name) for name in public}


def _signature_of(instance: Any) -> str:
    bases = type(instance).__mro__
    if any(base.__module__ == "gem.core" for base in bases):
        return "gem"
    if not hasattr(instance, "step") or hasattr(instance, "get_reward"):
        return "trl"
    takes_states = {"states", "state_dict"} & inspect.signature(instance.step).parameters.keys()
    if takes_states or any(base.__name__ == "AgentInstanceBase" for base in bases):
        return "openrlhf"
    return "parley"


def _text(found: Any, origin: str) -> str:
    if not isinstance(found, str | None):
        raise ResultError(f"{origin} gave the observation {found!r:.200}. It needs to be text")
    return str(found or "")


def _flag(found: Any, name: str, advice: str, reward: Any = None) -> bool:
    """0 and 1 will do, unless the reward beside them is a bool: then the two are swapped."""
    if as_number(found) not in (0, 1) or (_is_bool(reward) and not _is_bool(found)):
        raise ResultError(f"step gave {found!r:.80} as {name}, not True or False. {advice}")
    return bool(as_number(found))


def _is_bool(found: Any) -> bool:
    return "bool" in str(getattr(found, "dtype", type(found)))


def _framed(observation: str, info: Any) -> str:
    """With the prompt text that GEM keeps in `info`."""
    around = info if isinstance(info, Mapping) else {}
    parts = (around.get("prefix"), observation.rstrip("\n"), around.get("suffix"))
    return "\n".join(str(part) for part in parts if part)


def _entry(result: Any, key: str, origin: str) -> Any:
    if not isinstance(result, Mapping) or key not in result:
        raise ResultError(f"{origin} gave {result!r:.200}. It needs a dict with {key!r}")
    return result[key]
