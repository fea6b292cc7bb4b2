"""A remote JSON endpoint, called politely: bounded, rate-limited, and with retries."""

import asyncio
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Self

import httpx
import tenacity

from actors.errors import InputError, RunError
from actors.rewards.rewarder import RewarderConfig, scoring_error, variable_name
from actors.settings import bounded
from actors.types.transcript import Row

BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=10)
TRANSIENT = {408, 425, 429}
"""Worth another try, like every 5xx."""
REJECTED = {400, 413, 422}
"""About this request's content. Any other refusal would meet every request alike."""
MAX_REPLY_BYTES = 64 * 2**20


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
    retries: int = bounded(10, at_least=0)
    """Further tries after a time-out, a broken connection, or status 408, 425, 429 or 5xx."""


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
    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after

    @classmethod
    def of(cls, reason: str, headers: httpx.Headers) -> Self:
        """Retry-After is either seconds or a date."""
        header = headers.get("retry-after", "")
        try:
            return cls(reason, max(0.0, float(header)))
        except ValueError:
            date = parsedate_tz(header)
            return cls(reason, mktime_tz(date) - time.time() if date else 0.0)


class Endpoint:
    def __init__(self, name: str, url: str, config: EndpointConfig) -> None:
        self.name, self.url, self.config = name, url, config
        self.shown = url.partition("?")[0]
        self.key = _read_key(name, config.api_key_env)
        self.tls = httpx.create_ssl_context()  # Slow to build, so kept between calls.
        self.next_slot = 0.0

    def deadline(self) -> float:
        """When a call that starts now gives up: early enough not to count as a hung worker."""
        return time.monotonic() + 0.9 * self.config.timeout

    def post(self, requests: Sequence[HttpRequest], deadline: float) -> list[HttpReply]:
        """One reply for each request, in order. A RunError in one cancels the others."""
        try:
            return asyncio.run(self._post_all(requests, deadline))
        except* RunError as errors:
            first = errors.exceptions[0]
        raise first from None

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

    async def _post_all(self, requests: Sequence[HttpRequest], deadline: float) -> list[HttpReply]:
        slots = asyncio.Semaphore(self.config.concurrency)
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        client = httpx.AsyncClient(headers=headers, verify=self.tls, limits=limits, timeout=None)
        async with client, asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._persist(client, slots, request, deadline))
                for request in requests
            ]
        return [task.result() for task in tasks]

    async def _persist(
        self,
        client: httpx.AsyncClient,
        slots: asyncio.Semaphore,
        request: HttpRequest,
        deadline: float,
    ) -> HttpReply:
        def too_late(state: tenacity.RetryCallState) -> bool:
            return time.monotonic() + state.upcoming_sleep > deadline

        content = json.dumps(request.body, default=str).encode()
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            wait=_wait,
            stop=lambda state: state.attempt_number > self.config.retries or too_late(state),
            reraise=True,
        )
        retries = 0
        try:
            # The slot is kept while backing off, so a struggling server sees less load.
            async with asyncio.timeout(deadline - time.monotonic()), slots:
                async for attempt in retrying:
                    retries = attempt.retry_state.attempt_number - 1
                    with attempt:
                        return await self._send(client, content, retries)
        except _Transient as error:
            reason = f"gave up on {self.shown} after try {retries + 1}: {error}"
        except TimeoutError:
            reason = f"{self.shown} gave no score within rewards.{self.name}.timeout"
        if self.config.on_error == "fail":
            # The run ends either way, so do not sit out the retries of the other requests.
            raise scoring_error(self.name, request.row, reason)
        return HttpReply(error=reason, retries=retries)

    async def _send(self, client: httpx.AsyncClient, content: bytes, retries: int) -> HttpReply:
        await self._take_turn()
        response, text = await self._exchange(client, content)
        status = response.status_code
        if response.is_success:
            try:
                return HttpReply(json.loads(text), retries=retries)
            except (ValueError, RecursionError):
                return HttpReply(
                    error=f"the reply is not JSON: {self.quote(text)}", retries=retries
                )
        if status in (401, 403):
            # The body is left out, because servers like to echo part of the key.
            fix = f"Check {self.config.api_key_env}" if self.key else "Set api_key_env"
            raise RunError(f"rewards.{self.name}: {self.shown} refused access ({status}). {fix}")
        reason = f"status {status}, {self.quote(text)}"
        if status in TRANSIENT or response.is_server_error:
            raise _Transient.of(reason, response.headers)
        if status in REJECTED:
            return HttpReply(error=reason, rejected=True, retries=retries)
        raise RunError(f"rewards.{self.name}: {self.shown} answered {reason}. Check the address")

    async def _exchange(
        self, client: httpx.AsyncClient, content: bytes
    ) -> tuple[httpx.Response, str]:
        body = bytearray()
        try:
            # httpx's own time-outs are per read, so a reply that trickles in never meets them.
            async with (
                asyncio.timeout(self.config.request_timeout),
                client.stream("POST", self.url, content=content) as response,
            ):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise _Transient(f"the reply is over {MAX_REPLY_BYTES // 2**20} MiB")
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


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return BACKOFF(state) + (max(error.retry_after, 0.0) if isinstance(error, _Transient) else 0.0)


def _read_key(name: str, variable: str | None) -> str:
    if not variable:
        return ""
    if not variable.isidentifier():
        raise InputError(f"rewards.{name}.api_key_env: needs the name of an environment variable")
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        found = "holds characters that no header can carry" if key else "is not set"
        raise InputError(f"rewards.{name}.api_key_env: {variable_name(variable)} {found}")
    return key
