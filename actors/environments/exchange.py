"""What passes between the driver and a worker. An `episode` is a number that is never reused."""

from typing import NamedTuple

from actors.types.episode import Answer, Ask, Ended
from actors.types.transcript import Row


class Start(NamedTuple):
    episode: int
    row: Row
    seed: int


class Answered(NamedTuple):
    episode: int
    ticket: int
    answer: Answer | None


class Abandon(NamedTuple):
    episode: int


class Asked(NamedTuple):
    episode: int
    ticket: int
    """Comes back with the answer. A turn's number would not do, as a retry has the same ones."""
    ask: Ask


class Finished(NamedTuple):
    episode: int
    ended: Ended


class Notice(NamedTuple):
    """The user is told of each topic once."""

    topic: str
    text: str


Order = Start | Answered | Abandon
Event = Asked | Finished | Notice
