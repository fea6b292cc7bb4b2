"""A remote JSON endpoint, called politely: rate-limited, and with retries."""

import asyncio
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import httpx
import tenacity

from actors.errors import RunError
from actors.rewards import statuses
from actors.rewards.address import Address
from actors.rewards.outage import WAIT_SECONDS, Outage
from actors.rewards.rewarder import RewarderConfig, scoring_error
from actors.rewards.streaming import Batch, StreamingRewarder, batches
from actors.settings import bounded
from actors.types.transcript import Row

BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=10)
MAX_REPLY_BYTES = 64 * 2**20
RETRIES = 10
ROWS_TO_REJECT = 8
"""A server that rejects this many rows before it accepts any is taken to reject them all."""
TRIES_TO_REJECT = 8
"""Of a good request, once the server has accepted any. A gateway may reject some at random."""


@dataclass(kw_only=True)
class EndpointConfig(RewarderConfig):
    """A rewarder that calls a server."""

    api_key_env: str | None = None
    """Environment variable that holds the key."""
    api_key_header: str = "Authorization"
    """The header that carries the key: this one as a bearer key, or `api-key` for Azure."""
    concurrency: int = bounded(16, at_least=1)
    """Requests that each worker has under way at once."""
    requests_per_second: float | None = bounded(None, above=0)
    """Rate limit for all workers together, retries included. Null: none."""
    request_timeout: float = bounded(60.0, above=0)
    """Seconds that one request may take, from connecting to the reply's last byte."""
    retries: int = bounded(RETRIES, at_least=0)
    """Further tries after a time-out, a broken connection, or status 408, 409, 425, 429 or 5xx."""
    wait_for_server: float | None = bounded(None, at_least=0)
    """Seconds to wait out an outage. Null: 600; 180 before any answer; 0 if `retries` < 10."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not re.fullmatch(r"[\w-]+", self.api_key_header, re.ASCII):
            yield "api_key_header: needs a header's name alone, such as api-key"

    def standalone(self) -> Self:
        return replace(super().standalone(), wait_for_server=self.wait_for_server or 0.0)


@dataclass(frozen=True)
class HttpRequest:
    body: Any
    row: Row
    """The first sample in it, for messages."""
    divisible: bool = False
    """It holds several samples, and goes again in parts if it is rejected."""
    control: Any = None
    """A body that is like it in all but the sample, and has nothing to object to."""


@dataclass(frozen=True)
class HttpReply:
    """The parsed JSON body, or why there is none."""

    body: Any = None
    error: str | None = None
    rejected: bool = False
    """The server refused what the request held."""
    retries: int = 0


class RejectsAll(RunError):
    """The server rejects a request whatever its sample."""

    reason: str
    """In the server's words."""


class _Transient(Exception):
    def __init__(self, reason: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after
        self.unavailable = status is None or status in statuses.UNAVAILABLE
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
        self,
        name: str,
        config: EndpointConfig,
        url: str,
        route: str = "",
        advice: str = "Check the address",
    ) -> None:
        """`advice` is for a refusal that every request would meet, such as a 404."""
        self.name, self.config, self._advice = name, config, advice
        self.address = Address(name, url, route, config.api_key_env, config.api_key_header)
        self.shown, self.quote = self.address.shown, self.address.quote
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self.client = httpx.AsyncClient(headers=self.address.headers, limits=limits, timeout=None)
        self.next_slot = 0.0
        wait = config.wait_for_server
        hurried = wait is None and config.retries < RETRIES
        self.outage = Outage(name, self.shown, 0.0 if hurried else wait)
        self._accepted: bytes | None = None
        """The smallest request that has succeeded."""
        self._rejected_rows: set[str] = set()
        self._under_way = 0
        self.abandoned: str | None = None
        """Why the requests that are waiting are not sent: the wait for the server ran out."""

    async def post(self, request: HttpRequest) -> HttpReply:
        content, tries = json.dumps(request.body, default=str).encode(), _Tries()
        self._under_way += 1
        try:
            reply = self.abandoned or await self._persist(content, tries)
        finally:
            self._under_way -= 1
        if isinstance(reply, HttpReply):
            if reply.error is None:
                self._accepted = min(self._accepted or content, content, key=len)
            elif reply.rejected and not request.divisible:
                await self._require_sample_at_fault(request, reply.error)
            return reply
        if self.config.on_error == "fail":
            # The run ends either way, so do not sit out the retries of the other requests.
            raise scoring_error(self.name, request.row, reply)
        return HttpReply(error=reply, retries=max(tries.failed - 1, 0))

    async def _require_sample_at_fault(self, request: HttpRequest, reason: str) -> None:
        """Tell a rejection of this sample from one that all will meet, by a good request."""
        if self._accepted is None:
            self._rejected_rows.add(request.row.name)
            # A rejection is quick, so it may overtake requests that are about to succeed.
            if len(self._rejected_rows) >= ROWS_TO_REJECT and not self._under_way:
                raise RunError(
                    f"{self.name}: {self.shown} has rejected {len(self._rejected_rows)} rows and "
                    f"accepted none. For {request.row.name}: {reason}. {self._advice}"
                )
        good = json.dumps(request.control).encode() if request.control else self._accepted
        insisting = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda r: isinstance(r, HttpReply) and r.rejected),
            stop=tenacity.stop_after_attempt(TRIES_TO_REJECT if self._accepted else 1),
            wait=BACKOFF,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        reply: object = await insisting(self._persist, good, _Tries()) if good else None
        if isinstance(reply, HttpReply) and reply.rejected:
            rejection = RejectsAll(
                f"{self.name}: {self.shown} rejects requests whatever their sample: {reply.error}. "
                "Mend that, and run the same command"
            )
            rejection.reason = str(reply.error)
            raise rejection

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
        if self._accepted is not None:
            try:
                await self._send(self._accepted, 0)
            except _Transient:
                tries.failed += 1

    async def _send(self, content: bytes, retries: int) -> HttpReply:
        await self._take_turn()
        response, text = await self._exchange(content)
        status = response.status_code
        if status not in statuses.UNAVAILABLE:
            self.outage.end()
            self.abandoned = None
        if response.is_success:
            try:
                return HttpReply(json.loads(text), retries=retries)
            except (ValueError, RecursionError):
                return HttpReply(
                    error=f"the reply is not JSON: {self.quote(text)}", retries=retries
                )
        if status in (401, 403):
            # The body is left out, because servers like to echo part of the key.
            raise RunError(f"{self.name}: {self.shown} refused access ({status}). {self._key_fix}")
        reason = f"status {status}, {self.quote(text)}"
        if statuses.is_out_of_quota(status, text):
            raise RunError(
                f"{self.name}: the quota at {self.shown} is used up: {reason}. "
                "Raise it, and run the same command"
            )
        passing = statuses.is_passing(response)
        if passing and not statuses.forbids_retry(response):
            raise _Transient(reason, status, statuses.retry_after(response.headers))
        if passing or status in statuses.REJECTED:
            return HttpReply(error=reason, rejected=True, retries=retries)
        raise RunError(f"{self.name}: {self.shown} answered {reason}. {self._advice}")

    @property
    def _key_fix(self) -> str:
        fix = f"Check {self.config.api_key_env}" if self.address.key else "Set api_key_env"
        azure = "api-version=" in self.address.url and "api-key" not in self.address.headers
        return f"{fix}. For a key of Azure's, set api_key_header to api-key" if azure else fix

    async def _exchange(self, content: bytes) -> tuple[httpx.Response, str]:
        body = bytearray()
        try:
            # httpx's own time-outs are per read, so a reply that trickles in never meets them.
            async with (
                asyncio.timeout(self.config.request_timeout),
                self.client.stream("POST", self.address.url, content=content) as response,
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

    def __init__(self, name: str, endpoint: Endpoint, batch_size: int) -> None:
        super().__init__(name, endpoint.config)
        self.endpoint = endpoint
        self._batch_size = batch_size

    @property
    def slots(self) -> int:
        return self.endpoint.config.concurrency

    def calls(self, samples: Batch) -> list[Batch]:
        self.endpoint.abandoned = None  # New samples try again a server that was given up.
        return batches(samples, self._batch_size)

    async def release(self) -> None:
        await self.endpoint.client.aclose()


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return BACKOFF(state) + (error.retry_after if isinstance(error, _Transient) else 0.0)
