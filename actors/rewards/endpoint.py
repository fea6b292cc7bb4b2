"""A remote JSON endpoint, called politely: rate-limited, and with retries."""

import asyncio
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Self

import httpx
import tenacity

from actors.errors import InputError, RunError
from actors.rewards.outage import WAIT_SECONDS, Outage
from actors.rewards.rewarder import RewarderConfig, scoring_error, variable_name
from actors.rewards.streaming import Batch, StreamingRewarder, batches
from actors.settings import bounded
from actors.types.transcript import Row

BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=10)
UNAVAILABLE = {408, 425, 429, 502, 503, 504, 529}
"""What a server that is down or overloaded says, or its proxy. Other 5xx are only tried again."""
REJECTED = {400, 413, 422}
"""About this request's content. Any other refusal would meet every request alike."""
MAX_REPLY_BYTES = 64 * 2**20
RETRIES = 10


@dataclass(kw_only=True)
class EndpointConfig(RewarderConfig):
    """A rewarder that calls a server."""

    api_key_env: str | None = None
    """Environment variable that holds the bearer key."""
    concurrency: int = bounded(16, at_least=1)
    """Requests that each worker has under way at once."""
    requests_per_second: float | None = bounded(None, above=0)
    """Rate limit for all workers together, retries included. Null: none."""
    request_timeout: float = bounded(60.0, above=0)
    """Seconds that one request may take, from connecting to the reply's last byte."""
    retries: int = bounded(RETRIES, at_least=0)
    """Further tries after a time-out, a broken connection, or status 408, 425, 429 or 5xx."""
    wait_for_server: float | None = bounded(None, at_least=0)
    """Seconds to wait out an outage. Null: 600; 180 before any answer; 0 if `retries` < 10."""

    def standalone(self) -> Self:
        return replace(super().standalone(), wait_for_server=self.wait_for_server or 0.0)


def url_problems(key: str, url: str) -> Iterator[str]:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.userinfo:
        yield f"{key}: holds a user or password. Put the secret in a variable, and set api_key_env"
    elif parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        yield f"{key}: needs an address such as http://127.0.0.1:8000/path"


@dataclass(frozen=True)
class HttpRequest:
    body: Any
    row: Row
    """The first sample in it, for messages."""


@dataclass(frozen=True)
class HttpReply:
    """The parsed JSON body, or why there is none."""

    body: Any = None
    error: str | None = None
    rejected: bool = False
    """The server refused what the request held."""
    retries: int = 0


class _Transient(Exception):
    def __init__(self, reason: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after
        self.unavailable = status is None or status in UNAVAILABLE
        self.throttled = status == 429 or retry_after > 0


@dataclass
class _Tries:
    """One request's failures so far."""

    failed: int = 0
    counted: int = 0
    """Those that no outage explains, and that use up `retries`."""
    answers: int | None = None
    """`Outage.answers` at the last one."""


class Endpoint:
    def __init__(
        self, name: str, url: str, config: EndpointConfig, advice: str = "Check the address"
    ) -> None:
        """`advice` is for a refusal that every request would meet, such as a 404."""
        self.name, self.url, self.config, self._advice = name, url, config, advice
        self.shown = url.partition("?")[0]
        self.key = _read_key(name, config.api_key_env)
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self.client = httpx.AsyncClient(headers=headers, limits=limits, timeout=None)
        self.next_slot = 0.0
        wait = config.wait_for_server
        hurried = wait is None and config.retries < RETRIES
        self.outage = Outage(name, self.shown, 0.0 if hurried else wait)
        self.last_accepted: bytes | None = None
        self.abandoned: str | None = None
        """Why the requests that are waiting are not sent: the wait for the server ran out."""

    async def post(self, request: HttpRequest) -> HttpReply:
        content, tries = json.dumps(request.body, default=str).encode(), _Tries()
        reply = self.abandoned or await self._persist(content, tries)
        if isinstance(reply, HttpReply):
            return reply
        if self.config.on_error == "fail":
            # The run ends either way, so do not sit out the retries of the other requests.
            raise scoring_error(self.name, request.row, reply)
        return HttpReply(error=reply, retries=max(tries.failed - 1, 0))

    def redact(self, found: Any) -> Any:
        """Text or parsed JSON without our key, which a server may echo."""
        if isinstance(found, dict):
            return {key: self.redact(value) for key, value in found.items()}
        if isinstance(found, list):
            return [self.redact(value) for value in found]
        if isinstance(found, str) and self.key:
            escaped = json.dumps(self.key)[1:-1]
            for form in (self.key, escaped, escaped.replace("/", r"\/")):
                found = found.replace(form, "[key]")
        return found

    def quote(self, found: object) -> str:
        """A server's words, made fit for a message: short, escaped, and without our key."""
        shown = self.redact(str(self.redact(found)))
        return repr(shown if len(shown) <= 400 else f"{shown[:250]} ... {shown[-150:]}")

    async def _persist(self, content: bytes, tries: _Tries) -> HttpReply | str:
        """The reply, or the reason for giving up."""

        async def attempt() -> HttpReply | str:
            try:
                return await self._send(content, tries.failed)
            except _Transient as error:
                if reason := await self._reason_to_stop(error, tries):
                    return reason
                raise

        retry = tenacity.retry_if_exception_type(_Transient)
        return await tenacity.AsyncRetrying(retry=retry, wait=_wait)(attempt)

    async def _reason_to_stop(self, error: _Transient, tries: _Tries) -> str | None:
        outage = self.outage
        may_wait = error.unavailable and outage.limit > 0
        if may_wait and tries.answers == outage.answers and not error.throttled:
            await self._probe(tries)
        down = may_wait and tries.answers in (None, outage.answers)
        tries.answers = outage.answers
        tries.failed += 1
        tries.counted += not down

        reason = f"gave up on {self.shown} after try {tries.failed}: {error}"
        if down and not outage.extend(str(error)):
            self.abandoned = f"{reason}. {outage.advice()}"
            return self.abandoned
        if error.retry_after > max(outage.limit, WAIT_SECONDS):
            setting = f"{self.name}.wait_for_server"
            return f"{reason}. To wait the {error.retry_after:.0f} s that it asks, raise {setting}"
        if tries.counted > self.config.retries:
            return f"{reason}. {outage.advice()}" if error.unavailable and not may_wait else reason
        return None

    async def _probe(self, tries: _Tries) -> None:
        """Tell a server that is down from one that only this request upsets, by a good one."""
        if self.last_accepted is not None:
            try:
                await self._send(self.last_accepted, 0)
            except _Transient:
                tries.failed += 1

    async def _send(self, content: bytes, retries: int) -> HttpReply:
        await self._take_turn()
        response, text = await self._exchange(content)
        status = response.status_code
        if status not in UNAVAILABLE:
            self.outage.end()
            self.abandoned = None
        if response.is_success:
            self.last_accepted = content
            try:
                return HttpReply(json.loads(text), retries=retries)
            except (ValueError, RecursionError):
                return HttpReply(
                    error=f"the reply is not JSON: {self.quote(text)}", retries=retries
                )
        if status in (401, 403):
            # The body is left out, because servers like to echo part of the key.
            fix = f"Check {self.config.api_key_env}" if self.key else "Set api_key_env"
            raise RunError(f"{self.name}: {self.shown} refused access ({status}). {fix}")
        reason = f"status {status}, {self.quote(text)}"
        if status in UNAVAILABLE or response.is_server_error:
            raise _Transient(reason, status, _retry_after(response.headers))
        if status in REJECTED:
            return HttpReply(error=reason, rejected=True, retries=retries)
        raise RunError(f"{self.name}: {self.shown} answered {reason}. {self._advice}")

    async def _exchange(self, content: bytes) -> tuple[httpx.Response, str]:
        body = bytearray()
        try:
            # httpx's own time-outs are per read, so a reply that trickles in never meets them.
            async with (
                asyncio.timeout(self.config.request_timeout),
                self.client.stream("POST", self.url, content=content) as response,
            ):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        reason = f"the reply is over {MAX_REPLY_BYTES // 2**20} MiB"
                        raise _Transient(reason, response.status_code)
        except TimeoutError:
            raise _Transient(f"no reply within {self.config.request_timeout:g} s") from None
        except httpx.RequestError as error:
            raise _Transient(f"{type(error).__name__} {self.quote(error)}") from None
        return response, body.decode(errors="replace")

    async def _take_turn(self) -> None:
        if self.config.requests_per_second:
            now = time.monotonic()
            slot = max(now, self.next_slot)
            self.next_slot = slot + self.config.workers / self.config.requests_per_second
            await asyncio.sleep(slot - now)


class EndpointRewarder(StreamingRewarder):
    """A call is one request. It keeps its slot while it backs off, to spare a struggling server."""

    independent = True
    waits_are_bounded = True

    def __init__(self, name: str, config: EndpointConfig, url: str, batch_size: int) -> None:
        super().__init__(name, config)
        self.endpoint = Endpoint(f"rewards.{name}", url, config)
        self._batch_size = batch_size

    @property
    def slots(self) -> int:
        return self.endpoint.config.concurrency

    def calls(self, samples: Batch) -> list[Batch]:
        self.endpoint.abandoned = None  # New samples try again a server that was given up.
        return batches(samples, self._batch_size)

    async def release(self) -> None:
        await self.endpoint.client.aclose()


def _retry_after(headers: httpx.Headers) -> float:
    """In seconds. The header is either those or a date."""
    header = headers.get("retry-after", "")
    try:
        return max(0.0, float(header))
    except ValueError:
        date = parsedate_tz(header)
        return max(0.0, mktime_tz(date) - time.time()) if date else 0.0


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return BACKOFF(state) + (error.retry_after if isinstance(error, _Transient) else 0.0)


def _read_key(name: str, variable: str | None) -> str:
    if not variable:
        return ""
    if not variable.isidentifier():
        raise InputError(f"{name}.api_key_env: needs the name of an environment variable")
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        found = "holds characters that no header can carry" if key else "is not set"
        raise InputError(f"{name}.api_key_env: {variable_name(variable)} {found}")
    return key
