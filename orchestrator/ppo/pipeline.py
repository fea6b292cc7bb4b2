"""Which batches are under way: the one of this step, and with staleness the next one too."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from actors.bridge import Row, Transcript
from actors.types.batches import Request, Sample
from orchestrator.algorithm import seeds
from orchestrator.algorithm.seeds import Purpose
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples
from orchestrator.ppo.flight import Flight
from orchestrator.ppo.roles import Roles

_ID_FIELDS = ("ends", "prompt_ids", "action_ids")
_BYTE_FIELDS = ("response", "tail")


class Pipeline:
    def __init__(self, config: TrainConfig, prompts: Examples[Row], roles: Roles) -> None:
        self._config = config
        self._prompts = prompts
        self._roles = roles
        self._current: Flight | None = None
        self._ahead: Flight | None = None

    async def take(self, step: int) -> Flight:
        """This step's batch, once it is sampled. The next one is started, if it may be stale."""
        self._current, self._ahead = self._ahead, None
        if self._current is None:
            self._current = self._flight()
            self._current.sample(self._requests(step), version=step - 1)
        await self._current.samples()
        if self._config.algorithm.max_staleness:
            # After the last step too, so that an extended run equals one that never paused.
            judge = step < self._config.run.steps
            self._ahead = self._flight()
            self._ahead.sample_ahead(self._requests(step + 1), step - 1, judge)
        return self._current

    async def settle(self) -> None:
        """Wait until the engines are idle, so that their weights may change."""
        if self._ahead:
            await self._ahead.samples()

    def held_out(self, rows: Sequence[Row], version: int) -> Flight:
        """The same seeds every time, and none of training's."""
        self._current = self._flight()
        self._current.sample(self._seeded(rows, 1, Purpose.EVALUATION, 0), version)
        return self._current

    def state(self) -> list[list[dict[str, Any]]] | None:
        """The samples of the batch in flight. Their weights are gone, but scoring can be redone."""
        if self._ahead is None:
            return None
        by_prompt = self._ahead.by_prompt
        return [[_stored(sample) for sample in by_prompt[prompt]] for prompt in sorted(by_prompt)]

    def restore(self, state: Sequence[Sequence[Mapping[str, Any]]] | None) -> None:
        for flight in filter(None, (self._current, self._ahead)):
            flight.cancel()
        self._current = self._ahead = None
        if state:
            self._ahead = self._flight()
            self._ahead.land({n: list(map(_revived, samples)) for n, samples in enumerate(state)})

    def _flight(self) -> Flight:
        return Flight(self._roles, list(self._config.rewards))

    def _requests(self, step: int) -> list[Request]:
        data = self._config.data
        rows = self._prompts.batch(step, data.prompts_per_step, self._config.run.seed, data.shuffle)
        return self._seeded(rows, data.samples_per_prompt, Purpose.SAMPLING, step)

    def _seeded(self, rows: Sequence[Row], each: int, purpose: Purpose, step: int) -> list[Request]:
        random = seeds.generator(self._config.run.seed, purpose, step)
        drawn = random.integers(2**62, size=(len(rows), each)).tolist()
        return [Request(row, tuple(own)) for row, own in zip(rows, drawn, strict=True)]


def _stored(sample: Sample) -> dict[str, Any]:
    transcript, row = sample.transcript, sample.transcript.row
    return {
        "row": {
            "prompt": row.prompt,
            "columns": dict(row.columns),
            "name": row.name,
            "tools": row.tools,
            "given_text": row.given_text,
        },
        "turn": transcript.turn,
        **{name: base64.b64encode(getattr(transcript, name)).decode() for name in _BYTE_FIELDS},
        **{name: getattr(transcript, name).tolist() for name in _ID_FIELDS},
        "finish": transcript.finish,
        "fingerprint": transcript.fingerprint,
        "logprobs": sample.logprobs.tolist(),
        "version": sample.version,
        "counts": dict(sample.counts),
    }


def _revived(stored: Mapping[str, Any]) -> Sample:
    fields: dict[str, Any] = {name: base64.b64decode(stored[name]) for name in _BYTE_FIELDS}
    fields |= {name: np.array(stored[name], np.int32) for name in _ID_FIELDS}
    fields["turn"] = stored.get("turn")  # Older checkpoints have none.
    transcript = Transcript(
        Row(**stored["row"]), finish=stored["finish"], fingerprint=stored["fingerprint"], **fields
    )
    logprobs = np.array(stored["logprobs"], np.float32)
    return Sample(transcript, logprobs, stored["version"], stored["counts"])
