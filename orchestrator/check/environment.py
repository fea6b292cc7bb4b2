"""Playing one episode with a fixed reply, to see what breaks before any weights load."""

import time
from contextlib import closing
from dataclasses import dataclass, field, replace

from actors.environments import EnvironmentConfig
from actors.environments.exchange import Answered, Asked, Finished, Order, Start
from actors.errors import InputError
from actors.roles.environment import Environment
from actors.types.episode import Answer, Ask, Ended
from actors.types.transcript import Message, Prompt, Row

REPLY = "I would say 4."
# None of the user's tools is called, since they may act on the world.
_CALL = {"type": "function", "id": "call00000", "function": {"name": "unknown", "arguments": {}}}


@dataclass
class Trial:
    problems: list[str] = field(default_factory=list)
    """What would stop a run."""
    warnings: list[str] = field(default_factory=list)
    asks: list[Ask] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    """One for each ask."""
    ended: Ended | None = None

    @property
    def first(self) -> Ask | None:
        return self.asks[0] if self.asks else None

    @property
    def observation(self) -> Prompt | None:
        """What followed the first answer, if the episode went on."""
        return next((ask.observed for ask in self.asks if ask.after == 0), None)


def try_episode(config: EnvironmentConfig, row: Row, seed: int = 0) -> Trial:
    """It runs the user's code, and blocks. `config.missing()` is the part that does neither."""
    trial = Trial(problems=list(config.missing()))
    if trial.problems:
        return trial
    try:
        environment = Environment(replace(config, retries=min(config.retries, 1)))
    except InputError as error:
        return Trial(problems=[str(error)])
    with closing(environment):
        trial.ended = _play(environment, Start(0, row, seed), trial, config.kind != "agent")
    if trial.ended.error:
        when = f"with the reply {REPLY!r}" if trial.answers else "before the policy's first turn"
        story = f"environment: {row.name} failed {when}: {trial.ended.error}"
        (trial.problems if config.on_error == "fail" else trial.warnings).append(story)
    return trial


def _play(environment: Environment, start: Start, trial: Trial, calls_tools: bool) -> Ended:
    orders: list[Order] = [start]
    while True:
        events, orders = environment.exchange(orders), []
        for event in events:
            if isinstance(event, Finished):
                return event.ended
            if isinstance(event, Asked):
                if event.ask.turn == 0:
                    trial.asks, trial.answers = [], []
                trial.asks.append(event.ask)
                trial.answers.append(_answer(event.ask, calls_tools))
                orders.append(Answered(0, event.ticket, trial.answers[-1]))
            elif event.topic != "retry":  # If the retry fails too, that is the problem.
                trial.warnings.append(event.text)
        if not events:
            time.sleep(0.01)


def _answer(ask: Ask, calls_tools: bool) -> Answer:
    if calls_tools and ask.tools and ask.turn == 0:
        return Answer(Message(role="assistant", content="", tool_calls=[_CALL]))
    return Answer(Message(role="assistant", content=REPLY))
