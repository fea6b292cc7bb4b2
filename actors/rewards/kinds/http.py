"""A reward server, in Parley's protocol or in OpenRLHF's."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from actors.errors import RunError
from actors.rewards.columns import context, missing_label, response_parts
from actors.rewards.endpoint import EndpointConfig, EndpointRewarder, HttpRequest, url_problems
from actors.rewards.rules.signatures import ResultError, openrlhf_arguments, read_openrlhf
from actors.rewards.streaming import Split
from actors.settings import REQUIRED, bounded
from actors.types.score import Score
from actors.types.transcript import Transcript


@dataclass(kw_only=True)
class HttpConfig(EndpointConfig):
    """A server that scores batches of samples."""

    kind: str = "http"
    """The kind of rewarder."""
    url: str = REQUIRED
    """The address that takes the POST requests."""
    protocol: Literal["parley", "openrlhf"] = "parley"
    """The shape of requests and replies."""
    batch_size: int = bounded(32, at_least=1)
    """Samples in one request."""
    label_key: str = "label"
    """Column sent as OpenRLHF's `labels`. Without it, `reward_model.ground_truth` serves."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from url_problems("url", self.url)


class HttpRewarder(EndpointRewarder):
    Config = HttpConfig
    config: HttpConfig

    def __init__(self, name: str, config: HttpConfig) -> None:
        super().__init__(name, config, config.url, config.batch_size)

    @classmethod
    def check(cls, name: str, config: HttpConfig, columns: Collection[str] | None) -> list[str]:
        problems = super().check(name, config, columns)
        if config.label_key != HttpConfig.label_key:
            problems += missing_label(f"rewards.{name}.label_key", config.label_key, columns)
        return problems

    async def score_call(self, transcripts: list[Transcript]) -> list[Score] | Split:
        reply, count = await self.endpoint.post(self._request(transcripts)), len(transcripts)
        if reply.rejected and count > 1:
            # The batch is too large, or one sample offends and should fail alone.
            return Split((count + 1) // 2, {"retries": reply.retries})
        failures = [Score(error=reply.error)] * count
        return [
            replace(score, counts={**score.counts, "retries": 0 if i else reply.retries})
            for i, score in enumerate(failures if reply.error else self._read(reply.body, count))
        ]

    def _request(self, batch: list[Transcript]) -> HttpRequest:
        if self.config.protocol == "openrlhf":
            (queries, prompts, labels), _ = openrlhf_arguments(batch, self.config.label_key)
            return HttpRequest(
                {"query": queries, "prompts": prompts, "labels": labels}, batch[0].row
            )
        samples = [
            {
                "id": i,
                "prompt": context(sample),
                "response": sample.text,
                "finish": sample.finish,
                "columns": dict(sample.row.columns),
                **response_parts(sample),
                **({"tools": sample.tools} if sample.tools else {}),
            }
            for i, sample in enumerate(batch)
        ]
        return HttpRequest({"samples": samples}, batch[0].row)

    def _read(self, body: Any, count: int) -> list[Score]:
        """A reply of the wrong shape stops the run: no score in it can be matched to a sample."""
        read = read_openrlhf if self.config.protocol == "openrlhf" else _read_parley
        try:
            return read(self.endpoint.redact(body), count)
        except ResultError as error:
            raise RunError(
                f"rewards.{self.name}: from {self.endpoint.shown}, {error}. "
                f"Check that it speaks the {self.config.protocol} protocol"
            ) from None


def _read_parley(body: Any, count: int) -> list[Score]:
    entries = body.get("scores") if isinstance(body, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ResultError(f"got {body!r:.200} instead of a list of objects under 'scores'")
    if len(entries) != count:
        raise ResultError(f"got {len(entries)} scores for {count} samples")
    by_id = {entry["id"]: entry for entry in entries if isinstance(entry.get("id"), int)}
    if by_id.keys() != set(range(count)):
        raise ResultError(f"the scores do not carry the ids 0 to {count - 1}, once each")
    return [_read_entry(by_id[i]) for i in range(count)]


def _read_entry(entry: dict[str, Any]) -> Score:
    reason = entry["reason"] if isinstance(entry.get("reason"), str) else None
    if entry.get("error"):
        return Score(error=f"the server says {entry['error']!r:.500}", reason=reason)
    if "reward" not in entry:
        raise ResultError("a score has neither 'reward' nor 'error'")
    reward = entry["reward"]
    return Score(reason=reason) if reward is None else Score.of(reward, reason=reason)
