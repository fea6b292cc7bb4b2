"""One attempt at an episode: its turns, its rewards and its limits."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from actors.environments.config import EnvironmentConfig
from actors.types.episode import Answer, Ask, Ending, Policy
from actors.types.transcript import Message, Prompt, Row, Tools


class Turn(NamedTuple):
    number: int
    answer: Answer


class Episode:
    def __init__(
        self,
        config: EnvironmentConfig,
        row: Row,
        seed: int,
        policy: Policy,
        tell: Callable[[str, str], None],
    ) -> None:
        """`tell` takes a topic and a text, and the user hears of each topic once."""
        self.config = config
        self.row = row
        self.seed = seed % 2**32  # numpy's global generator takes no more.
        self.tell = tell
        self.rewards: dict[int, float] = {}
        self.counts = Counter[str]()
        self.ending: Ending = "done"
        self.last: int | None = None
        """The latest turn that was answered."""
        self._policy = policy
        self._asked = 0

    @property
    def out_of_turns(self) -> bool:
        return self._asked >= self.config.max_turns

    async def ask(
        self, after: int | None, observed: Prompt, tools: Tools = (), limit: int | None = None
    ) -> Turn | None:
        """None if a limit leaves no room for the turn, and `ending` then says which."""
        if self.out_of_turns:
            self.reach("max_turns")
            return None
        number, self._asked = self._asked, self._asked + 1
        if (answer := await self._policy(Ask(number, after, observed, tools, limit))) is None:
            self.reach("max_tokens")
            return None
        self.last = max(number, self.last or 0)
        return Turn(number, answer)

    def reach(self, ending: Ending) -> None:
        """An agent may go on after one limit, and meet the other. The first counts."""
        if self.ending == "done":
            self.ending = ending

    def observe(self, message: Message) -> Message:
        """Within its size, and with no half of a surrogate pair, which tokenizers refuse."""
        text, most = message["content"], self.config.max_observation_chars
        if len(text) > most:
            self.counts["observations_cut"] += 1
            mark = f"\n[cut from {len(text)} characters]\n"
            half = (most - len(mark)) // 2
            text = text[:half] + mark + text[-half:]
        return message | {"content": text.encode(errors="replace").decode()}

    def reward(self, reward: float) -> None:
        """For the latest turn."""
        if self.last is not None:
            self.rewards[self.last] = self.rewards.get(self.last, 0.0) + reward


Play = Callable[[Episode], Awaitable[None]]
"""What a kind of environment does. It raises a `Failure` if the attempt cannot go on."""
