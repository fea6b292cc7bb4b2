"""A reward server, in Parley's protocol or in OpenRLHF's."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from actors.config import TextConfig
from actors.errors import InputError, RunError
from actors.rewards.address import url_problems
from actors.rewards.columns import context, missing_label, response_parts
from actors.rewards.endpoint import Endpoint, EndpointConfig, EndpointRewarder, HttpRequest
from actors.rewards.queries import QueryWriter
from actors.rewards.rules.signatures import ResultError, openrlhf_arguments, read_openrlhf
from actors.rewards.streaming import Split
from actors.settings import REQUIRED, bounded, local_file
from actors.types.score import Score
from actors.types.transcript import Row, Transcript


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
    tokenizer: str | TextConfig | None = local_file(None)  # noqa: RUF009 - it returns a field
    """With `openrlhf`: the model whose chat template and end token make the query. Its name, or
    `{model: NAME, template: ...}` as for a role. Null: plain text."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from url_problems("url", self.url)
        if self.tokenizer and self.protocol != "openrlhf":
            yield "tokenizer: only OpenRLHF's protocol sends chat markup. Set protocol to openrlhf"


class HttpRewarder(EndpointRewarder):
    Config = HttpConfig
    config: HttpConfig

    def __init__(self, name: str, config: HttpConfig) -> None:
        advice = f"Check the address, and that it speaks the {config.protocol} protocol"
        endpoint = Endpoint(f"rewards.{name}", config, config.url, advice=advice)
        super().__init__(name, endpoint, config.batch_size)
        self._queries = _query_writer(name, config)

    @classmethod
    def check(cls, name: str, config: HttpConfig, columns: Collection[str] | None) -> list[str]:
        problems = super().check(name, config, columns)
        if config.label_key != HttpConfig.label_key:
            problems += missing_label(f"rewards.{name}.label_key", config.label_key, columns)
        try:
            if writer := _query_writer(name, config):
                writer.write(Transcript.of(Row("Question"), "Answer"))
        except InputError as error:
            problems.append(str(error))
        return problems

    async def score_call(self, transcripts: list[Transcript]) -> list[Score] | Split:
        count = len(transcripts)
        try:
            body = self._body(transcripts)
        except InputError as error:  # The chat template fails on one of them.
            return Split((count + 1) // 2, {}) if count > 1 else [Score(error=str(error))]
        reply = await self.endpoint.post(HttpRequest(body, transcripts[0].row, count > 1))
        if reply.rejected and count > 1:
            # The batch is too large, or one sample offends and should fail alone.
            return Split((count + 1) // 2, {"retries": reply.retries})
        failures = [Score(error=reply.error)] * count
        return [
            replace(score, counts={**score.counts, "retries": 0 if i else reply.retries})
            for i, score in enumerate(failures if reply.error else self._read(reply.body, count))
        ]

    def _body(self, batch: list[Transcript]) -> dict[str, Any]:
        if self.config.protocol == "openrlhf":
            (queries, prompts, labels), _ = openrlhf_arguments(batch, self.config.label_key)
            if self._queries:
                queries, prompts = zip(*map(self._queries.write, batch), strict=True)
            return {"query": queries, "prompts": prompts, "labels": labels}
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
        return {"samples": samples}

    def _read(self, body: Any, count: int) -> list[Score]:
        """A reply of the wrong shape stops the run: no score in it can be matched to a sample."""
        read = read_openrlhf if self.config.protocol == "openrlhf" else _read_parley
        try:
            return read(self.endpoint.address.redact(body), count)
        except ResultError as error:
            raise RunError(
                f"rewards.{self.name}: from {self.endpoint.shown}, {error}. "
                f"Check that it speaks the {self.config.protocol} protocol"
            ) from None


def _query_writer(name: str, config: HttpConfig) -> QueryWriter | None:
    if not (given := config.tokenizer):
        return None
    text = TextConfig(model=given) if isinstance(given, str) else given
    return QueryWriter(f"rewards.{name}.tokenizer", text)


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
