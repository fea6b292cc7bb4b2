"""Log-probs of given tokens, from a completions endpoint with vLLM's `prompt_logprobs`."""

import asyncio
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from actors.bridge import Floats, Row, Tokens, Vocabulary
from actors.errors import RunError
from actors.progress import report_progress
from actors.rewards.endpoint import Endpoint, HttpRequest
from actors.rewards.rewarder import scoring_error
from actors.teachers.config import ServedTeacherConfig

_LEAST_COMPARED = 4  # Words. A token or two may be decoded together with a neighbour.
_IMPOSSIBLE = -9999.0  # JSON has no -inf, so vLLM writes this.


class LogprobServer:
    """It is sent ids, so that the server can neither tokenize otherwise nor add a template."""

    def __init__(self, config: ServedTeacherConfig, vocabulary: Vocabulary) -> None:
        self._config, self._role = config, vocabulary.role
        self._spellings = vocabulary.segmenter.spellings
        self._model = config.served_model or config.model
        advice = (
            f"Check {self._role}.url, which usually ends in /v1. If the server does not know the "
            f"model as {self._model!r}, set {self._role}.served_model"
        )
        self._endpoint = Endpoint(self._role, config, config.url, "/completions", advice)
        self._slots = asyncio.Semaphore(config.concurrency)
        # Connections belong to one loop, and calls come on any thread.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def logprobs(self, sequences: Sequence[tuple[Tokens, Row]]) -> list[Floats | str]:
        """For each sequence, its [reads] or why there are none."""
        return asyncio.run_coroutine_threadsafe(self._ask_all(sequences), self._loop).result()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._endpoint.client.aclose(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _ask_all(self, sequences: Sequence[tuple[Tokens, Row]]) -> list[Floats | str]:
        self._endpoint.abandoned = None  # New samples try again a server that was given up.
        asking = [asyncio.create_task(self._ask(*each)) for each in sequences]
        try:
            return await asyncio.gather(*asking)
        finally:
            for task in asking:
                task.cancel()

    async def _ask(self, tokens: Tokens, row: Row) -> Floats | str:
        ids = tokens.ids.tolist()
        body = {"model": self._model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        async with self._slots:
            reply = await self._endpoint.post(HttpRequest(body, row))
        report_progress()
        if (error := reply.error) is None:
            logprobs = self._read(reply.body, ids)[tokens.reads]
            if (usable := np.isfinite(logprobs) & (logprobs > _IMPOSSIBLE)).all():
                return logprobs
            first = usable.argmin()
            token = self._spellings[ids[tokens.reads[first] + 1]].decode(errors="replace")
            error = f"the server gives {token!r} no probability (log-prob {logprobs[first]:g})"
        if self._config.on_error == "fail":
            raise scoring_error(self._role, row, error)
        return error

    def _read(self, body: Any, ids: list[int]) -> Floats:
        """[tokens - 1] The first token has no log-prob."""
        try:
            listed = body["choices"][0]["prompt_logprobs"][1:]
            entries = [each[str(index)] for each, index in zip(listed, ids[1:], strict=True)]
            numbers = (entry["logprob"] for entry in entries)
            logprobs = [np.nan if number is None else float(number) for number in numbers]
        except (LookupError, TypeError, ValueError):
            raise RunError(
                f"{self._role}: {self._endpoint.shown} gave no log-prob for each of the "
                f"{len(ids)} ids that it was sent, but {self._endpoint.quote(body)}. "
                "It must answer `prompt_logprobs` as vLLM's server does"
            ) from None
        self._require_same_tokens(ids[1:], [entry.get("decoded_token") for entry in entries])
        return np.array(logprobs, np.float32)

    def _require_same_tokens(self, ids: list[int], decoded: list[Any]) -> None:
        """Another model would give log-probs for these ids too, of a text that nobody wrote."""
        words = [
            (word.decode(), theirs)
            for index, theirs in zip(ids, decoded, strict=True)
            if isinstance(theirs, str) and (word := self._spellings[index].strip()).isalpha()
        ]
        differing = [(ours, theirs) for ours, theirs in words if ours not in theirs]
        if len(words) >= _LEAST_COMPARED and 2 * len(differing) > len(words):
            ours, theirs = differing[0]
            raise RunError(
                f"{self._role}: the server reads the id of {ours!r} as "
                f"{self._endpoint.quote(theirs)}, so it has another tokenizer. "
                f"Set {self._role}.model to the model that it serves"
            )
