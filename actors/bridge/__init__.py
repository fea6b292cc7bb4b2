"""Roles exchange text, not ids: a Transcript crosses, and each role's codec encodes it."""

from actors.bridge.codec import ContextOverflow
from actors.bridge.critic import CriticCodec
from actors.bridge.pair import PairCodec
from actors.bridge.policy import PolicyCodec
from actors.bridge.reference import ReferenceCodec
from actors.bridge.scorer import ScorerCodec
from actors.bridge.supervised import SupervisedCodec
from actors.bridge.vocabulary import Vocabulary
from actors.types.spans import Spans
from actors.types.transcript import (
    Finish,
    Floats,
    Ints,
    Message,
    Prompt,
    Reply,
    Row,
    Tokens,
    Tools,
    Transcript,
)

__all__ = [
    "ContextOverflow",
    "CriticCodec",
    "Finish",
    "Floats",
    "Ints",
    "Message",
    "PairCodec",
    "PolicyCodec",
    "Prompt",
    "ReferenceCodec",
    "Reply",
    "Row",
    "ScorerCodec",
    "Spans",
    "SupervisedCodec",
    "Tokens",
    "Tools",
    "Transcript",
    "Vocabulary",
]
