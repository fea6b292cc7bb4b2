"""Roles whose made-up results have the sizes of real ones."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from actors.types.batches import Update, Weighted
from actors.types.held import Held
from actors.types.score import Score
from actors.types.spans import Spans
from actors.types.trajectory import ReferenceLogprobs, Request, Trajectory, Values
from actors.types.transcript import Floats, Transcript

PROMPT_TOKENS = 256
_AT_ONCE = 128
_COUNTS = {"response_tokens": 1.0, "seconds": 0.0}


def _logprobs(transcript: Transcript) -> Floats:
    return transcript.action_ids.astype(np.float32) / -(2**15)


class StandIn:
    """It plays every role."""

    def __init__(self, name: str, tokens: int, ends_a_call: int) -> None:
        self.sender = self
        self._name = name
        self._actions = tokens - PROMPT_TOKENS
        self._ends_a_call = ends_a_call
        self._running: list[Request] = []

    def generate(self, requests: Sequence[Request], version: int) -> list[Trajectory]:
        """It writes `_AT_ONCE` responses at a time, and those end in no order."""
        running = [*self._running, *requests]
        begun = random.sample(running[:_AT_ONCE], min(_AT_ONCE, len(running)))
        self._running = begun[self._ends_a_call :] + running[_AT_ONCE:]
        return [self._sampled(request, version) for request in begun[: self._ends_a_call]]

    def _sampled(self, request: Request, version: int) -> Trajectory:
        ids = np.random.default_rng(request.seed).integers(2**16, size=self._actions, dtype="i4")
        ends = 4 * np.arange(1, len(ids) + 1, dtype=np.int32)
        prompt, text = np.zeros(PROMPT_TOKENS, np.int32), b"word" * len(ids)
        transcript = Transcript(request.row, text, "eos", ends, prompt, ids)
        counts = {"policy": {"cut": 0, "noncanonical": 0, "seconds": 0.0}}
        versions = np.full(len(ids), version, np.int32)
        return Trajectory(request.key, transcript, _logprobs(transcript), versions, counts)

    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        return [Score(float(each.action_ids[0] % 2)) for each in transcripts]

    def logprobs(self, transcripts: Sequence[Transcript]) -> list[Floats] | list[ReferenceLogprobs]:
        own = list(map(_logprobs, transcripts))
        if self._name == "policy":
            return own
        return [ReferenceLogprobs(1.1 * x, Spans.identity(len(x)), dict(_COUNTS)) for x in own]

    def values(self, transcripts: Sequence[Transcript]) -> list[Values]:
        return [Values(_logprobs(each) + 1, dict(_COUNTS)) for each in transcripts]

    def update(self, batch: Sequence[Weighted[Trajectory]], *_: object) -> Update[Floats]:
        return Update({"loss": 0.0}, 1.0, [_logprobs(each.example.transcript) for each in batch])

    def read(self, share: Held[Any]) -> Any:
        return share.get()

    def precision(self) -> str:
        return "bf16"

    def open(self, host: str, broadcast_to: int, on_this_device: int) -> list[None]:
        return [None] * (on_this_device + 1)

    def connect(self, channels: object) -> None:
        pass

    def send(self, version: int, everything: bool) -> None:
        pass

    def receive(self, version: int, resume: bool) -> None:
        pass
